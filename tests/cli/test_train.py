import json
import sys

import numpy as np
import pytest
import torch
from matplotlib.image import imread
from monai.data import set_track_meta
from monai.networks.nets import UNet
from monai.utils import set_determinism

from fastcore.cli import main
from fastcore.cli._decathlon import read_decathlon
from fastcore.cli._demo import read_demo
from fastcore.cli._task import Case, Task
from fastcore.cli._train import _dice
from tests.support import decathlon, run, save


@pytest.fixture(autouse=True)
def restore_monais_switches():
    yield
    set_track_meta(True)
    set_determinism(None)


@pytest.fixture
def data(tmp_path):
    return decathlon(tmp_path / "données $x^$ 1")


def train(data, out, *flags, epochs=1):
    return main(["train", str(data), "--out", str(out), "--device", "cpu", "--epochs", str(epochs), *flags])


def metrics_of(out):
    return json.loads((out / "metrics.json").read_text())


def edit(data, change):
    listing = json.loads((data / "dataset.json").read_text())
    change(listing)
    (data / "dataset.json").write_text(json.dumps(listing))


def test_it_learns_and_writes_its_results(data, tmp_path, calls, capsys):
    edit(data, lambda listing: listing["labels"].update({"1": r"_$\bright$"}))
    out = tmp_path / "new" / "run"
    assert train(data, out, epochs=100) == 0
    assert calls.count(("cpp", "gather")) == 200
    assert [call for call in calls if call != ("cpp", "gather")] == [
        ("cpp", "forward"),
        ("cpp", "backward"),
        ("cpp", "step"),
    ] * 100
    assert "epoch 100/100" in capsys.readouterr().out
    assert {path.name for path in out.iterdir()} == {"checkpoint.pt", "metrics.json", "training.png"}

    metrics = metrics_of(out)
    assert metrics["mean_dice"] > 0.85
    assert metrics["backend"] == "cpp"
    assert metrics["data"]["held_out"] == ["case_0.nii.gz", "case_5.nii.gz"]
    assert all(metrics["seconds"][phase] > 0 for phase in ("data", "model", "loss", "optimizer"))
    assert imread(out / "training.png").std() > 0.1

    checkpoint = torch.load(out / "checkpoint.pt", weights_only=True)
    UNet(**checkpoint["config"]["network"]).load_state_dict(checkpoint["model"])
    assert checkpoint["epoch"] == checkpoint["scheduler"]["last_epoch"] == 100


def test_the_seed_decides_the_run_and_the_backend_does_not(data, tmp_path, monkeypatch):
    for name, seed, backend in (("a", "1", "cpp"), ("b", "1", "cpp"), ("c", "2", "cpp"), ("d", "1", "reference")):
        monkeypatch.setenv("FASTCORE_BACKEND", backend)
        assert train(data, tmp_path / name, "--seed", seed, epochs=3) == 0
        assert metrics_of(tmp_path / name)["backend"] == backend
    a, b, c, d = (metrics_of(tmp_path / name)["epoch_losses"] for name in "abcd")
    assert a == b != c
    assert d == pytest.approx(a, rel=1e-3)


@pytest.mark.parametrize(
    ("options", "flags", "dims", "channels"),
    [
        ({"shape": (20, 18)}, [], 2, 1),
        ({"shape": (20, 18, 1), "channels": 3}, [], 2, 3),
        ({"channels": 2, "values": (7, 255), "suffix": ".nii"}, [], 3, 2),
        ({"shape": (16, 16, 3), "cases": 2}, ["--patch-size", "24", "--batch-size", "9"], 3, 1),
    ],
)
def test_kinds_of_data(tmp_path, options, flags, dims, channels):
    assert train(decathlon(tmp_path / "data", **options), tmp_path / "out", *flags) == 0
    network = metrics_of(tmp_path / "out")["config"]["network"]
    assert (network["spatial_dims"], network["in_channels"], network["out_channels"]) == (dims, channels, 2)


def test_more_labels_than_fit_a_byte(data, tmp_path):
    edit(data, lambda listing: listing["labels"].update({str(value): "part" for value in range(3, 300)}))
    assert train(data, tmp_path / "out", "--patch-size", "8") == 0
    assert len(metrics_of(tmp_path / "out")["dice"]) == 299


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_as_windows_and_macos_save_them(data, encoding):
    expected = read_decathlon(data)
    index = data / "dataset.json"
    index.write_bytes(index.read_text().replace("/", "\\\\").replace("\n", "\r\n").encode(encoding))
    (data / "imagesTr" / "._case_0.nii.gz").write_bytes(b"junk")
    save(data / "labelsTr" / "case_0.nii.gz", expected.held_out[0].label[0].astype(np.float32) * 1.00001)
    actual = read_decathlon(data)
    for ours, theirs in zip(actual.training + actual.held_out, expected.training + expected.held_out, strict=True):
        assert np.array_equal(ours.image, theirs.image)
        assert np.array_equal(ours.label, theirs.label)


IMAGE, LABEL, SHAPE = "imagesTr/case_3.nii.gz", "labelsTr/case_3.nii.gz", (16, 18, 17)
DAMAGE = {
    "has no dataset.json": lambda d: (d / "dataset.json").unlink(),
    "is not valid JSON": lambda d: (d / "dataset.json").write_text("{"),
    "needs 'labels'": lambda d: edit(d, lambda listing: listing.update(labels={"background": 0})),
    "two cases or more": lambda d: edit(d, lambda listing: listing.update(training=[])),
    "training entry 2 needs": lambda d: edit(d, lambda listing: listing["training"][1].pop("label")),
    "case_0.nii.gz twice": lambda d: edit(d, lambda listing: listing["training"].append(listing["training"][0])),
    "case_3.nii.gz is listed in dataset.json but does not exist": lambda d: (d / LABEL).unlink(),
    "case_3.nii.gz is not a readable NIfTI": lambda d: (d / IMAGE).write_bytes((d / IMAGE).read_bytes()[:900]),
    "case_3.nii.gz contains NaN": lambda d: save(d / IMAGE, np.full(SHAPE, np.nan, np.float32)),
    "case_3.nii.gz has shape (16, 18, 9)": lambda d: save(d / LABEL, np.zeros((16, 18, 9), np.uint8)),
    "case_3.nii.gz contains the value 3": lambda d: save(d / LABEL, np.full(SHAPE, 3, np.uint8)),
    "case_3.nii.gz is 3D with 2 channel": lambda d: save(d / IMAGE, np.zeros((*SHAPE, 2), np.float32)),
}


@pytest.mark.parametrize("message", DAMAGE)
def test_bad_data_stops_the_run_with_one_line(data, tmp_path, capsys, message):
    DAMAGE[message](data)
    assert train(data, tmp_path / "out") == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
    assert not list((tmp_path / "out").iterdir())


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--patch-size", "10"], "multiple of 4"),
        (["--patch-size", "8", "8"], "1 or 3 sizes"),
        (["--lr", "1e39"], "try a lower --lr"),
        (["--device", "cuda:99"], "this machine has only cpu"),
        (["--lr", "1e30", "--epochs", "9"], "try a lower --lr"),
    ],
)
def test_bad_flags(data, tmp_path, capsys, flags, message):
    assert train(data, tmp_path / "out", *flags) == 1
    assert message in capsys.readouterr().err


def test_an_earlier_run_is_kept_unless_asked_and_survives_a_failed_write(data, tmp_path, capsys, monkeypatch):
    out = tmp_path / "out"
    assert train(data, out) == 0
    before = {path: path.read_bytes() for path in out.iterdir()}
    assert train(data, out) == 1
    assert "--overwrite" in capsys.readouterr().err

    def full_disk(descriptor):
        raise OSError(28, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr("os.fsync", full_disk)
        assert train(data, out, "--overwrite") == 1
    assert "checkpoint.pt: No space left" in capsys.readouterr().err
    assert {path: path.read_bytes() for path in out.iterdir()} == before
    assert train(data, out, "--overwrite", epochs=2) == 0
    assert metrics_of(out)["config"]["epochs"] == 2


def test_accents_on_an_ascii_console(data, tmp_path):
    edit(data, lambda listing: listing.update(name="Données"))
    command = (sys.executable, "-m", "fastcore", "train", data, "--out", tmp_path / "out", "--epochs=1")
    assert r"Donn\xe9es" in run(*command, env={"PYTHONIOENCODING": "ascii"}).stdout
    assert metrics_of(tmp_path / "out")["data"]["name"] == "Données"


def test_a_missing_extra_is_named(tmp_path, capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, "nilearn", None)
    assert main(["train", "--out", str(tmp_path)]) == 1
    assert '".[demo]"' in capsys.readouterr().err


def test_dice_counts_only_the_cases_that_hold_a_class():
    labels, predictions = np.array([[[1, 1, 0, 0]], [[1, 2, 2, 2]]]), np.array([[1, 0, 2, 0], [1, 2, 0, 0]])
    task = Task("", "", {1: "a", 5: "b", 9: "c"}, [], [Case("", label, label) for label in labels], 1)
    assert _dice(task, list(predictions)) == {1: pytest.approx((2 / 3 + 1) / 2), 5: 0.5, 9: None}


def test_the_demo_holds_out_a_coronal_slab():
    task = read_demo()
    (slab,) = task.held_out
    assert np.array_equal(slab.label, slab.label[:, ::-1])  # it spans both mirrored hemispheres
    assert set(np.unique(slab.label)) == {0, 1, 2}
    seen = {case.image[0, :, y].tobytes() for case in task.training for y in range(case.image.shape[2])}
    assert not any(slab.image[0, :, y].tobytes() in seen for y in range(slab.image.shape[2]))


@pytest.mark.slow
def test_the_demo_reaches_its_score(tmp_path):
    done = run(sys.executable, "-m", "fastcore", "train", "--out", tmp_path, "--device", "cpu")
    assert "easy task" in done.stdout
    assert "warning" not in done.stderr
    assert metrics_of(tmp_path)["backend"] == "cpp"
    assert metrics_of(tmp_path)["mean_dice"] >= 0.85
