"""The predict command."""

import os
import shutil
import threading
import unicodedata

import nibabel
import numpy as np
import pytest
import SimpleITK as sitk
import tifffile
import torch
from monai.inferers import sliding_window_inference
from monai.networks.nets import UNet
from PIL import Image

from fastcore._compat.module_calls import override_of
from fastcore.cli import main, scans
from fastcore.cli.predict.steps import Steps
from fastcore.cli.scans.labels import Labels
from fastcore.cli.stored_run import loading as _run
from fastcore.cli.stored_run.plan import WINDOW_RANGE, Plan
from tests import forks
from tests.cli.runs import metrics_of, train
from tests.cli.scan_files import OBLIQUE, reoriented, save_scan
from tests.support import ROOT, decathlon

VALUES = np.array([0, 7, 300], np.int16)
CLASSES = np.zeros((14, 12, 10), np.uint8)
CLASSES[1:6, 2:9, 1:5], CLASSES[8:13, 1:5, 4:9], CLASSES[10:12, 9:11, 1:3], CLASSES[1:3, 10:, 8:] = 1, 2, 1, 2
IMAGE, LABEL = CLASSES.astype(np.int16) * 100, VALUES[CLASSES]


def nearest_level(config):
    """A network that gives the classes 0, 1 and 2 to the intensities 0, 100 and 200 of its last channel."""
    dims, channels = config["network"]["spatial_dims"], config["network"]["in_channels"]
    network = (torch.nn.Conv3d if dims == 3 else torch.nn.Conv2d)(channels, 3, 1).requires_grad_(False)
    levels = torch.linspace(0, WINDOW_RANGE, 3)
    network.weight.zero_().view(3, -1)[:, -1] = 2 * levels
    network.bias.copy_(-(levels**2))
    return network


@pytest.fixture
def store(tmp_path, monkeypatch):
    """Stores a run whose network is `nearest_level`."""
    monkeypatch.setattr(_run, "build_network", nearest_level)

    def store(name="checkpoint.pt", dims=3, channels=1, values=(7, 300), **plan):
        config = {
            "network": {"spatial_dims": dims, "in_channels": channels},
            "activation": "softmax",
            "patch_size": (8,) * dims,
            "plan": Plan(dims, reorient=True, windows=((0, 200),) * channels, **plan).to_config(),
            "labels": Labels({(value,): f"organ {value}" for value in values}).to_config(),
        }
        contents = {"format_version": 2, "config": config, "model": nearest_level(config).state_dict()}
        (tmp_path / "run").mkdir(exist_ok=True)
        torch.save(contents, tmp_path / "run" / name)
        return tmp_path / "run"

    return store


def predict(run, images, out, *flags):
    return main(["predict", str(run), str(images), "--out", str(out), "--device", "cpu", *flags])


def voxels_of(path):
    return sitk.GetArrayFromImage(sitk.ReadImage(str(path))).T


def names_in(folder):
    return sorted(path.name for path in folder.iterdir())


@pytest.mark.parametrize("flags", [[], ["--stock"], ["--mirror"], ["--amp"]])
def test_each_result_has_the_name_grid_and_values_of_its_case(tmp_path, store, flags):
    turn, accented = [[2, -1], [0, 1], [1, -1]], unicodedata.normalize("NFD", "é $x 1.5")
    results = {"a_0000.nii.gz": "a.nii.gz", "b.nrrd": "b.nrrd", f"{accented}.mha": f"{accented}.mha"}
    results["patient/series"] = "patient_series.nii.gz"
    for name in results:
        save_scan(tmp_path / "in" / name, *reoriented(IMAGE, OBLIQUE, turn))
    run = store(spacing=(0.8 / 3, 1.25, 2.5), mirror_axes=(1, 2))  # a third, so that every voxel's centre is kept
    out = tmp_path / "out"
    assert predict(run, tmp_path / "in", out, *flags) == 0
    assert names_in(out) == sorted(results.values())
    expected, affine = reoriented(LABEL, OBLIQUE, turn)
    for name in results.values():
        np.testing.assert_array_equal(voxels_of(out / name), expected, strict=True)
        np.testing.assert_allclose(scans.read_header(out / name).affine, affine, atol=1e-4)


@pytest.mark.parametrize("stock", [False, True])
def test_the_network_is_accelerated_unless_it_is_stock(tmp_path, store, monkeypatch, stock):
    built = []
    monkeypatch.setattr(_run, "build_network", lambda config: (built.append(nearest_level(config)), built[-1])[1])
    assert predict(store(), save_scan(tmp_path / "a.nii", IMAGE), tmp_path / "out", *["--stock"] * stock) == 0
    assert [bool(override_of(network)) for network in built] == [not stock]


def test_pictures(tmp_path, store):
    (images := tmp_path / "in").mkdir()
    blocks = np.kron([[0, 1, 2], [2, 0, 0]], np.ones((8, 8), np.uint8)).astype(np.uint8)  # which JPEG keeps
    for name in ("a.png", "b.tif", "c.JPG"):
        Image.fromarray(np.stack([blocks * 100] * 3, -1)).save(images / name)
    out = tmp_path / "out"
    assert predict(store(dims=2, channels=3), images, out) == 0
    assert names_in(out) == ["a.png", "b.tif", "c.png"]
    for path in out.iterdir():
        np.testing.assert_array_equal(Image.open(path), VALUES[blocks])


def test_a_file_for_each_channel(tmp_path, store, capsys):
    for name, voxels in {"a_0000": IMAGE * 0, "a_0001": IMAGE, "b_0000": IMAGE, "c": IMAGE}.items():
        save_scan(tmp_path / "in" / f"{name}.nii", voxels)
    out = tmp_path / "out"
    assert predict(store(channels=2), tmp_path / "in", out) == 1
    assert names_in(out) == ["a.nii"]
    np.testing.assert_array_equal(voxels_of(out / "a.nii"), LABEL)
    errors = capsys.readouterr().err
    assert "b_0001.nii does not exist" in errors
    assert "c.nii has 1 channel(s), but the run was trained on 2" in errors


@pytest.mark.parametrize("stock", [[], ["--stock"]])
@pytest.mark.parametrize("values", [[], ["300"]])
def test_keeping_the_largest_component(tmp_path, store, values, stock):
    image, expected = save_scan(tmp_path / "a.nii", IMAGE), LABEL.copy()
    expected[1:3, 10:, 8:] = 0
    expected[10:12, 9:11, 1:3] = 7 if values else 0
    assert predict(store(), image, tmp_path / "out", *stock, "--keep-largest", *values) == 0
    np.testing.assert_array_equal(voxels_of(tmp_path / "out/a.nii"), expected)


def test_the_best_weights_are_the_default(tmp_path, store):
    run, image = store(), save_scan(tmp_path / "a.nii", IMAGE)
    store("best.pt", values=(1, 2))
    ways = [(run, [], CLASSES), (run, ["--weights", "last"], LABEL), (run / "checkpoint.pt", [], LABEL)]
    for source, flags, expected in ways:
        assert predict(source, image, tmp_path / "out", "--overwrite", *flags) == 0
        np.testing.assert_array_equal(voxels_of(tmp_path / "out/a.nii"), expected)


def test_bad_files_are_reported_and_a_rerun_does_only_those(tmp_path, store, capsys):
    run, images, out = store(), tmp_path / "in", tmp_path / "out"
    for name in ("a.nii", "b.nii", "c.nii", "d.nii", "d_0000.nii", "e.nii", "subfolder/f.nii"):
        save_scan(images / name, IMAGE)
    (images / "b.nii").write_bytes(b"junk")
    (out / "c.nii").mkdir(parents=True)
    assert predict(run, images, out) == 1
    errors = capsys.readouterr().err
    for part in ("b.nii is not a readable", "cannot write", "would both give d.nii", "subfolder", "4 of 6 case(s)"):
        assert part in errors
    assert names_in(out) == ["a.nii", "c.nii", "e.nii"]

    save_scan(images / "b.nii", IMAGE)
    (images / "d_0000.nii").unlink()
    (out / "c.nii").rmdir()
    (out / "a.nii").write_bytes(b"corrected by hand")
    os.utime(out / "e.nii", (0, 0))
    assert predict(run, images, out) == 1
    assert "already holds a.nii, e.nii" in capsys.readouterr().err
    assert predict(run, images, out, "--skip-existing") == 0
    assert "older than the weights or the image: e.nii" in capsys.readouterr().err
    assert (out / "a.nii").read_bytes() == b"corrected by hand"
    assert all((voxels_of(out / f"{name}.nii") == LABEL).all() for name in "bcde")


@pytest.mark.parametrize("given", ["folder", "file", "links"])
def test_an_input_is_never_overwritten(tmp_path, store, capsys, given):
    image = save_scan(tmp_path / "in/a.nii", IMAGE)
    before = image.read_bytes()
    (tmp_path / "links").mkdir()
    (tmp_path / "links/a_0000.nii").symlink_to(image)
    images = {"folder": image.parent, "file": image, "links": tmp_path / "links"}[given]
    assert predict(store(), images, tmp_path / "links/../in", "--overwrite") == 1
    assert ("folder of the images" if given == "folder" else "would replace the image") in capsys.readouterr().err
    assert (names_in(image.parent), image.read_bytes()) == (["a.nii"], before)


MISTAKES = {
    "does not exist; expected the --out folder": ("nowhere", "a.nii", "out"),
    "nowhere does not exist": ("run", "nowhere", "out"),
    "holds no scans": ("run", "run", "out"),
    "cannot write to the folder": ("run", "a.nii", "a.nii/out"),
    "has no best.pt": ("run", "a.nii", "out", "--weights", "best"),
    "the run's classes are [7, 300]": ("run", "a.nii", "out", "--keep-largest", "1"),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_mistakes_stop_it_before_any_work(tmp_path, store, capsys, monkeypatch, message):
    store()
    save_scan(tmp_path / "a.nii", IMAGE)
    monkeypatch.chdir(tmp_path)
    assert predict(*MISTAKES[message]) == 1
    assert message in capsys.readouterr().err.splitlines()[-1]
    assert not (tmp_path / "out").exists()


def test_a_case_that_runs_out_of_memory_fails_alone(tmp_path, store, capsys, monkeypatch):
    def infer(self, prepared, infer=Steps.infer):
        return torch.empty(2**60, dtype=torch.uint8) if prepared.header.path.stem == "a" else infer(self, prepared)

    monkeypatch.setattr(Steps, "infer", infer)
    for name in "ab":
        save_scan(tmp_path / f"in/{name}.nii", IMAGE)
    assert predict(store(), tmp_path / "in", tmp_path / "out") == 1
    assert f"out of memory while predicting {tmp_path / 'in/a.nii'}" in capsys.readouterr().err
    assert names_in(tmp_path / "out") == ["b.nii"]


def test_reading_and_writing_overlap_with_the_network(tmp_path, store, monkeypatch):
    """The three steps wait for each other, on three cases, and would time out if they ran in turn."""
    together, met = threading.Barrier(3, timeout=20), []

    def meet(step, stem, path_of):
        original = getattr(Steps, step)

        def waiting(self, first, *others):
            if path_of(first).stem == stem:
                met.append(together.wait())
            return original(self, first, *others)

        monkeypatch.setattr(Steps, step, waiting)

    meet("write", "a", lambda case: case.result)
    meet("infer", "b", lambda prepared: prepared.header.path)
    meet("read", "c", lambda case: case.result)
    for name in "abc":
        save_scan(tmp_path / f"in/{name}.nii", IMAGE)
    assert predict(store(), tmp_path / "in", tmp_path / "out") == 0
    assert sorted(met) == [0, 1, 2]


def test_an_interruption_leaves_only_whole_files(tmp_path, store, monkeypatch):
    def infer(self, prepared, infer=Steps.infer):
        if prepared.header.path.stem == "b":
            raise KeyboardInterrupt
        return infer(self, prepared)

    monkeypatch.setattr(Steps, "infer", infer)
    for name in "abc":
        save_scan(tmp_path / f"in/{name}.nii", IMAGE)
    assert predict(store(), tmp_path / "in", tmp_path / "out") == 130
    assert names_in(tmp_path / "out") == ["a.nii"]
    np.testing.assert_array_equal(voxels_of(tmp_path / "out/a.nii"), LABEL)


def test_a_run_of_the_first_release_predicts_as_it_validated(tmp_path):
    data, run = decathlon(tmp_path / "data", shape=(16, 18)), tmp_path / "run"
    run.mkdir()
    saved = torch.load(shutil.copy(ROOT / "tests/formats/run_v1.pt", run / "checkpoint.pt"))
    assert predict(run, data / "imagesTr", tmp_path / "out") == 0
    network = UNet(**saved["config"]["network"]).double().eval()
    network.load_state_dict(saved["model"])
    for path in (data / "imagesTr").iterdir():
        image = nibabel.load(path).get_fdata()
        image = torch.from_numpy((image - image.mean()) / image.std())[None, None]
        best, channel = sliding_window_inference(image, 8, 4, network, mode="gaussian")[0].max(0)
        expected = ((channel + 1) * (best > 0)).numpy()
        assert len(np.unique(expected)) == 3
        np.testing.assert_array_equal(nibabel.load(tmp_path / "out" / path.name).get_fdata(), expected)


@pytest.mark.slow
def test_from_training_to_the_score_that_training_reported(tmp_path, data):
    run, images = tmp_path / "run", tmp_path / "in"
    assert train(data, run, epochs=6) == 0
    images.mkdir()
    for name in metrics_of(run)["data"]["held_out"]:
        shutil.copy(data / "imagesTr" / name, images)
    assert predict(run, images, tmp_path / "out", "--weights", "last") == 0
    folders = [str(tmp_path / "out"), str(data / "labelsTr"), "--out", str(tmp_path / "scores")]
    assert main(["evaluate", *folders, "--only-predicted"]) == 0
    assert metrics_of(tmp_path / "scores")["mean_dice"] == pytest.approx(metrics_of(run)["mean_dice"], abs=1e-3)
    assert metrics_of(run)["mean_dice"] > 0.3


@pytest.mark.slow
def test_two_processes_share_the_cases_and_the_exit_status(tmp_path):
    images, out = decathlon(tmp_path / "data", shape=(16, 18), cases=4) / "imagesTr", tmp_path / "out"
    (images / "case_1.nii.gz").write_bytes(b"junk")
    command = ("-m", "fastcore", "predict", ROOT / "tests/formats/run_v1.pt", images, "--out", out, "--device", "cpu")
    first, second = forks.two_ranks(*command, check=False)
    assert (first.returncode, second.returncode) == (1, 1)
    assert (first.stderr + second.stderr).count("1 of 4 case(s) failed") == 1
    assert names_in(out) == [f"case_{number}.nii.gz" for number in (0, 2, 3)]
    assert all((first.stdout + second.stdout).count(name) == 1 for name in names_in(out))


@pytest.mark.parametrize(("reads_units", "spacing"), [(True, 0.002), (False, 0.002), (False, 1), (True, 1)])
def test_a_run_from_before_units_were_read_takes_a_scan_as_it_learnt(tmp_path, store, capsys, reads_units, spacing):
    calibration = {"resolution": (0.5, 0.5), "metadata": {"axes": "ZYX", "spacing": 2, "unit": "um"}}
    tifffile.imwrite(tmp_path / "a.tif", np.moveaxis(IMAGE, -1, 0), imagej=True, **calibration)
    status = predict(store(spacing=(spacing,) * 3, reads_units=reads_units), tmp_path / "a.tif", tmp_path / "out")
    if reads_units and spacing == 1:
        assert status == 1
        assert "has voxels of 0.002x0.002x0.002 mm, but the run's are 1x1x1" in capsys.readouterr().err
    else:
        np.testing.assert_array_equal(scans.read_label(tmp_path / "out/a.tif").voxels[0], LABEL)
