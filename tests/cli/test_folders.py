"""Users' folders: the ordinary ones are read, and a bad one stops the run with one line."""

import gzip
import json
import os
import unicodedata

import numpy as np
import pytest
import torch
from PIL import Image

from fastcore.cli.common.job import Job
from fastcore.cli.train.cases.folder import read_folder
from fastcore.cli.train.loop import Trainer
from tests.cli.runs import edit, metrics_of, train
from tests.support import save


def all_cases(data):
    task = read_folder(data, Job())
    return [*task.held_out, *task.training]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_as_windows_and_macos_save_them(data, encoding):
    expected = all_cases(data)
    index = data / "dataset.json"
    index.write_bytes(index.read_text().replace("/", "\\\\").replace("\n", "\r\n").encode(encoding))
    (data / "imagesTr" / "._case_0.nii.gz").write_bytes(b"junk")
    save(data / "labelsTr" / "case_0.nii.gz", expected[0].label[0].astype(np.float32) * 1.00001)
    for ours, theirs in zip(all_cases(data), expected, strict=True):
        assert np.array_equal(ours.image, theirs.image)
        assert np.array_equal(ours.label, theirs.label)


IMAGE, LABEL, SHAPE = "imagesTr/case_3.nii.gz", "labelsTr/case_3.nii.gz", (16, 18, 17)


def flip_a_bit(data):
    """In the last voxel, where it still makes a number."""
    packed = bytearray(gzip.compress(gzip.decompress((data / IMAGE).read_bytes()), compresslevel=0))
    packed[packed.rindex(gzip.decompress(packed)[-4:])] ^= 1
    (data / IMAGE).write_bytes(packed)


DAMAGE = {
    "has no dataset.json": lambda d: (d / "dataset.json").unlink(),
    "is not valid JSON": lambda d: (d / "dataset.json").write_text("{"),
    "needs 'labels'": lambda d: edit(d, lambda listing: listing.update(labels=["a", "b"])),
    "no label other than": lambda d: edit(d, lambda listing: listing.update(labels={"background": 0})),
    "0 is the background": lambda d: edit(d, lambda listing: listing["labels"].update({"0": "a", "1": "Background"})),
    "nested hundreds deep": lambda d: (d / "dataset.json").write_text('{"a":' * 20000),
    "the limit is 67,108,864": lambda d: os.truncate(d / "dataset.json", 2**26 + 1),
    "the limit is 4,096": lambda d: edit(
        d, lambda listing: listing["labels"].update(dict.fromkeys(range(3, 5000), "a"))
    ),
    "the limit is 200,000": lambda d: edit(d, lambda listing: listing.update(training=[0] * 200001)),
    "entry 3 has the key 'image2'": lambda d: edit(d, lambda listing: listing["training"][2].update(image2="b")),
    "entry 3 has the key 'mask'": lambda d: edit(d, lambda listing: listing["training"][2].update(mask="m.nii")),
    "entry 3 has the key 'Fold'": lambda d: edit(d, lambda listing: listing["training"][2].update(Fold=1)),
    "has the key 'val'": lambda d: edit(d, lambda listing: listing.update(val=[listing["training"].pop()])),
    "the reader 'Mine'": lambda d: edit(d, lambda listing: listing.update(overwrite_image_reader_writer="Mine")),
    "nothing to learn": lambda d: [save(path, np.zeros(SHAPE, np.uint8)) for path in d.glob("labelsTr/*")],
    "'1' appears twice": lambda d: (d / "dataset.json").write_text('{"labels": {"1": "a", "1": "b"}}'),
    "two cases or more": lambda d: edit(d, lambda listing: listing.update(training=[])),
    "training entry 2 needs": lambda d: edit(d, lambda listing: listing["training"][1].pop("label")),
    "case_0.nii.gz twice": lambda d: edit(d, lambda listing: listing["training"].append(listing["training"][0])),
    "case_3.nii.gz does not exist": lambda d: (d / LABEL).unlink(),
    "case_3.nii.gz is not a readable NIfTI": lambda d: (d / IMAGE).write_bytes((d / IMAGE).read_bytes()[:900]),
    "case_3.nii.gz is not a readable NIfTI file: Compressed file ended": lambda d: (d / IMAGE).write_bytes(
        (d / IMAGE).read_bytes()[:-4]
    ),
    "case_3.nii.gz is not a readable NIfTI file: CRC check failed": flip_a_bit,
    "case_3.nii.gz contains NaN": lambda d: save(d / IMAGE, np.full(SHAPE, np.nan, np.float32)),
    "case_3.nii.gz has shape (16, 18, 9)": lambda d: save(d / LABEL, np.zeros((16, 18, 9), np.uint8)),
    "case_3.nii.gz contains the value 3": lambda d: save(d / LABEL, np.full(SHAPE, 3, np.uint8)),
    "case_3.nii.gz has 2 channel": lambda d: save(d / IMAGE, np.zeros((*SHAPE, 2), np.float32)),
}


@pytest.mark.parametrize("message", DAMAGE)
def test_bad_data_stops_the_run_with_one_line(data, tmp_path, capsys, message):
    DAMAGE[message](data)
    assert train(data, tmp_path / "out") == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
    assert not list((tmp_path / "out").iterdir())


def test_accents_as_a_mac_spells_them(data):
    edit(data, lambda listing: listing["training"][0].update(image="imagesTr/é 0.nii.gz"))
    (data / "imagesTr/case_0.nii.gz").rename(data / unicodedata.normalize("NFD", "imagesTr/é 0.nii.gz"))
    assert unicodedata.normalize("NFC", read_folder(data, Job()).held_out[0].name) == "é 0.nii.gz"


PLAIN = {"background": 0, "b": 2, "a": 1, "c": "3"}


def write(path, array):
    Image.fromarray(array).save(path) if path.suffix == ".png" else save(path, array)


def values(shape):
    return (np.indices(shape)[0] * 4 // shape[0]).astype(np.uint8)


def nnunet(folder, shape=(12, 10, 9), ending=".nii.gz", channels=2, labels=PLAIN):
    """Four stripes of values. Channel 0 rises with the value, and channel 1 falls."""
    for part in ("imagesTr", "labelsTr"):
        (folder / part).mkdir(parents=True)
        (folder / part / ".DS_Store").write_bytes(b"junk")
        (folder / part / f"._cas é_0_0000{ending}").write_bytes(b"junk")
    for case in range(3):
        write(folder / f"labelsTr/cas é_{case}{ending}", values(shape))
        for channel in range(channels):
            write(
                folder / f"imagesTr/cas é_{case}_{channel:04}{ending}", 3 - values(shape) if channel else values(shape)
            )
    names = {str(channel): "MR" for channel in range(channels)}
    fields = {"channel_names": names, "labels": labels, "numTraining": 3, "file_ending": ending}
    (folder / "dataset.json").write_text(json.dumps(fields))
    return folder


@pytest.mark.parametrize(
    ("shape", "ending"), [((12, 10, 9), ".nii.gz"), ((12, 10, 1), ".nii"), ((12, 10), ".nii"), ((12, 10), ".png")]
)
def test_an_nnunet_folder(tmp_path, shape, ending):
    task = read_folder(nnunet(tmp_path, shape, ending), Job())
    assert [case.name for case in all_cases(tmp_path)] == ["cas é_0", "cas é_1", "cas é_2"]
    assert list(task.labels.regions.items()) == [((1,), "a"), ((2,), "b"), ((3,), "c")]
    expected = values(shape).squeeze()
    rising = (expected - expected.mean()) / expected.std()
    np.testing.assert_array_equal(task.training[0].label, expected[None], strict=True)
    np.testing.assert_allclose(task.training[0].image, [rising, -rising], rtol=1e-6)


def test_nnunet_cases_listed_by_path(tmp_path):
    expected = read_folder(nnunet(tmp_path), Job())
    listed = {
        name: {"images": [f"imagesTr/{name}_{n:04}.nii.gz" for n in range(2)], "label": f"labelsTr/{name}.nii.gz"}
        for name in ("cas é_0", "cas é_2")
    }
    edit(tmp_path, lambda listing: listing.update(dataset=listed))
    assert read_folder(tmp_path, Job()).all_training == expected.all_training[1:]


def test_colour_pictures_and_palette_labels(tmp_path):
    data, stripes = nnunet(tmp_path / "data", (12, 10), ".png", channels=1), values((12, 10))
    edit(data, lambda listing: listing.update(channel_names={"0": "R", "1": "G", "2": "B"}))
    for case in range(3):
        write(data / f"imagesTr/cas é_{case}_0000.png", np.dstack([stripes, 3 - stripes, stripes, stripes][: 3 + case]))
    label = Image.fromarray(stripes)
    label.putpalette([0, 0, 0, 255, 0, 0, 0, 255, 0, 0, 0, 255])
    label.save(data / "labelsTr/cas é_0.png")
    (case,) = read_folder(data, Job()).held_out
    assert np.array_equal(case.label[0], stripes)
    assert np.sign(case.image[:, 0, 0]).tolist() == [-1, 1, -1]
    assert train(data, tmp_path / "out") == 0


@pytest.mark.parametrize("mode", [[], ["--stock"]])
def test_ignored_voxels_teach_a_softmax_nothing(tmp_path, monkeypatch, mode):
    data = nnunet(tmp_path / "data", (12, 10), labels={"background": 0, "a": 1, "b": 3, "ignore": 2})
    gradient, label = gradient_of_one_step(data, tmp_path / "out", monkeypatch, "--activation", "softmax", *mode)
    assert gradient.shape[1] == 3
    assert torch.equal(gradient == 0, (label == 3).expand_as(gradient))
    assert metrics_of(tmp_path / "out")["config"]["classes"] == {"0": "background", "1": "a", "3": "b"}


def gradient_of_one_step(data, out, monkeypatch, *flags):
    """The loss's gradient with respect to the logits, and the batch's label."""
    gradients, step = [], Trainer._step

    def watched(self, batch):
        def watch(module, images, logits):
            logits.register_hook(lambda gradient: gradients.append((gradient, batch["label"])))

        with self.model.register_forward_hook(watch):
            return step(self, batch)

    monkeypatch.setattr(Trainer, "_step", watched)
    assert train(data, out, "--patch-size", "12", *flags) == 0
    (only,) = gradients
    return only


@pytest.mark.parametrize("mode", [[], ["--stock"]])
def test_regions_overlap_and_ignored_voxels_teach_nothing(tmp_path, monkeypatch, mode):
    data = nnunet(tmp_path / "data", (12, 10), labels={"background": 0, "whole": [1, 2], "core": 2, "ignore": 3})
    save(data / "labelsTr/cas é_1.nii.gz", np.full((12, 10), 3, np.uint8))
    masks, ignored = read_folder(data, Job()).labels.masks(torch.device("cpu"))(torch.arange(4).view(1, 1, 4))
    assert (masks.int().tolist(), ignored.int().tolist()) == ([[[0, 1, 1, 0], [0, 0, 1, 0]]], [[[0, 0, 0, 1]]])

    assert train(data, tmp_path / "out", "--activation", "softmax") == 1
    gradient, label = gradient_of_one_step(data, tmp_path / "out", monkeypatch, *mode)
    assert torch.equal(gradient == 0, (label == 3).expand_as(gradient))
    metrics = metrics_of(tmp_path / "out")
    assert [(row["label"], row["name"]) for row in metrics["dice"]] == [([1, 2], "whole"), (2, "core")]
    assert metrics["config"]["classes"] == {"1+2": "whole", "2": "core"}


def relabel(**labels):
    return lambda d: edit(d, lambda listing: listing["labels"].update(labels))


NNUNET_DAMAGE = {
    "cas é_1_0001.png does not exist": lambda d: (d / "imagesTr/cas é_1_0001.png").unlink(),
    "cas é_1.png does not exist": lambda d: (d / "labelsTr/cas é_1.png").unlink(),
    "cas é_1.png is not a readable picture": lambda d: (p := d / "labelsTr/cas é_1.png").write_bytes(
        p.read_bytes()[:50]
    ),
    "is in colour": lambda d: write(d / "labelsTr/cas é_1.png", np.tile(np.uint8([1, 0, 0]), (12, 10, 1))),
    "cas é_1_0001.png has shape (9, 9)": lambda d: write(d / "imagesTr/cas é_1_0001.png", values((9, 9))),
    "cas é_1_0002.png is channel 2": lambda d: write(d / "imagesTr/cas é_1_0002.png", values((12, 10))),
    "extra.png does not name its channel": lambda d: write(d / "imagesTr/extra.png", values((12, 10))),
    "'numTraining' 3, but the folders hold 2": lambda d: [path.unlink() for path in d.glob("*/cas é_1*")],
    "'file_ending' is '.npz'": lambda d: edit(d, lambda listing: listing.update(file_ending=".npz")),
    "needs 'channel_names'": lambda d: edit(d, lambda listing: listing.pop("channel_names")),
    "the label 'c' is 1.5": relabel(c=1.5),
    "'a' and 'c' are both 1": relabel(c=1),
    "0 is the background": relabel(background=7),
    "'regions_class_order' is [1, 9]": lambda d: edit(d, lambda listing: listing.update(regions_class_order=[1, 9])),
    "'ignore' must be one value": relabel(ignore=[4, 5]),
}


@pytest.mark.parametrize("message", NNUNET_DAMAGE)
def test_a_bad_nnunet_folder(tmp_path, capsys, message):
    NNUNET_DAMAGE[message](data := nnunet(tmp_path / "data", (12, 10), ".png"))
    assert train(data, tmp_path / "out") == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
