import contextlib
import itertools
import sys

import monai.metrics
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from matplotlib.image import imread
from monai.networks.nets import UNet

from fastcore._ops.convolution import reference as convolution
from fastcore._ops.convolution import table
from fastcore.cli import main
from fastcore.cli.common.job import Job
from fastcore.cli.stored_run.plan import Plan
from fastcore.cli.train.cases.demo import read_demo
from fastcore.cli.train.cases.task import Case, Labels, Options, Task
from fastcore.cli.train.loop import Trainer
from fastcore.cli.train.patches.epochs import epoch_cases
from fastcore.cli.train.stopwatch import Stopwatch
from fastcore.cli.train.validation import metric_options, validate
from fastcore.metrics import DiceMetric
from fastcore.optim import Adam
from tests import forks
from tests.cli.runs import checkpoint_of, edit, metrics_of, train
from tests.support import decathlon

TORCHS_CONVOLUTION = {name: getattr(convolution, name) for name in ("forward", "backward")}


def test_it_learns_and_writes_its_results(data, tmp_path, calls, capsys, monkeypatch):
    for name, function in TORCHS_CONVOLUTION.items():  # no fallback: the table gives torch the passes that it does best
        monkeypatch.setattr(convolution, name, function)
    convolved = []
    for kernel, name in itertools.product(table.KERNELS.values(), TORCHS_CONVOLUTION):
        real = getattr(kernel, name)
        monkeypatch.setattr(kernel, name, lambda *args, real=real, name=name: convolved.append(name) or real(*args))
    edit(data, lambda listing: listing["labels"].update({"1": r"_$\bright$"}))
    out = tmp_path / "new" / "run"
    assert train(data, out, epochs=100) == 0
    assert {backend for backend, _ in calls} == {"cpp"}
    assert calls.count(("cpp", "gather")) >= 200
    assert (calls.count(("cpp", "step")), calls.count(("cpp", "count"))) == (100, 4 * 2)
    assert min(calls.count(("cpp", "forward")), calls.count(("cpp", "backward"))) >= 100
    assert min(convolved.count("forward"), convolved.count("backward")) >= 100
    printed = capsys.readouterr().out
    assert "epoch 100/100" in printed
    assert "plan: orientation RAS, spacing 1x1x1 mm, intensity zscore, mirror none, patches of 16x16x16" in printed
    assert {path.name for path in out.iterdir()} == {"best.pt", "checkpoint.pt", "metrics.json", "training.png"}

    metrics = metrics_of(out)
    assert metrics["mean_dice"] > 0.85
    assert metrics["backend"] == "cpp"
    assert metrics["data"]["held_out"] == ["case_0.nii.gz", "case_5.nii.gz"]
    assert all(metrics["seconds"][phase] > 0 for phase in ("data", "model", "loss", "optimizer"))
    seconds, step = metrics["seconds"], metrics["step_ms"]
    assert metrics["steps"] == 100
    assert step["outside_model"] == pytest.approx(10 * (seconds["data"] + seconds["loss"] + seconds["optimizer"]))
    assert step["whole"] == pytest.approx(step["outside_model"] + 10 * seconds["model"])
    assert imread(out / "training.png").std() > 0.1

    checkpoint = torch.load(out / "checkpoint.pt", weights_only=True)
    UNet(**checkpoint["config"]["network"]).load_state_dict(checkpoint["model"])
    assert checkpoint["epoch"] == checkpoint["scheduler"]["last_epoch"] == 100


def test_the_seed_decides_the_run_and_the_backend_does_not(data, tmp_path, monkeypatch):
    pytest.importorskip("fastcore._C")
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


def test_more_labels_than_fit_a_byte(tmp_path):
    data = decathlon(tmp_path / "data", shape=(16, 18), cases=2)
    edit(data, lambda listing: listing["labels"].update({str(value): "part" for value in range(3, 300)}))
    assert train(data, tmp_path / "out") == 0
    assert len(metrics_of(tmp_path / "out")["dice"]) == 299


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--patch-size", "10"], "multiple of 4"),
        (["--patch-size", "8", "8"], "1 or 3 sizes"),
        (["--patch-size", "8", "--amp"], "pass --patch-size 12 8 8, or drop --amp"),
        (["--lr", "1e39"], "try a lower --lr"),
        (["--patch-size", "12", "--model-size", "medium"], "multiple of 8 from 16"),
        (["--patch-size", "40000"], "GB is free; lower --batch-size or --patch-size"),
        (["--spacing", "1", "2"], "1 or 3 lengths"),
        (["--spacing", "0.001"], "train with a larger --spacing"),
        (["--window", "5", "-5"], "LOW below HIGH"),
        (["--window", "-5", "5", "--intensity", "zscore"], "drop one"),
        (["--mirror", "x", "--augment", "none"], "drop one"),
        (["--mirror", "x", "none"], "none alone"),
        (["--cache", "memory", "--cache-dir", "unused"], "drop one"),
        (["--fold", "5"], "the folds 0 to 4"),
        (["--device", "0,1"], "start several with torchrun"),
        (["--device", "cuda:99"], "--device is 'cuda:99', but torch"),
        (["--lr", "1e30", "--epochs", "9"], "try a lower --lr"),
    ],
)
def test_bad_flags(data, tmp_path, capsys, flags, message):
    if "1e39" in flags:  # torch's own Adam raises at a rate beyond float32
        pytest.importorskip("fastcore._C")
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
    with open(tmp_path / "console", "w", encoding="ascii") as console, contextlib.redirect_stdout(console):
        assert main(["train", str(data), "--out", str(tmp_path / "out"), "--epochs=1"]) == 0
    assert r"Donn\xe9es" in (tmp_path / "console").read_text()
    assert metrics_of(tmp_path / "out")["data"]["name"] == "Données"


def test_a_missing_extra_is_named(tmp_path, capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, "nilearn", None)
    assert main(["train", "--out", str(tmp_path)]) == 1
    assert '".[demo]"' in capsys.readouterr().err


# A fused scale and shift round once. Fused resampling computes its coordinates in another order.
@pytest.mark.parametrize(("flags", "atol"), [(["--augment", "light"], 1e-6), (["--activation", "softmax"], 1e-4)])
def test_stock_is_the_same_job_without_fastcores_parts(data, tmp_path, monkeypatch, calls, flags, atol):
    batches, step = [], Trainer._step
    monkeypatch.setattr(Trainer, "_step", lambda self, batch: batches.append(batch) or step(self, batch))
    with monkeypatch.context() as rebound:  # even if a program has rebound the stock names to fastcore's classes
        rebound.setattr(torch.optim, "Adam", Adam)
        rebound.setattr(monai.metrics, "DiceMetric", DiceMetric)
        assert train(data, tmp_path / "stock", "--stock", "--batch-size", "2", *flags, epochs=3) == 0
    assert (len(batches), calls) == (6, [])
    assert train(data, tmp_path / "ours", "--batch-size", "2", *flags, epochs=3) == 0
    torch.testing.assert_close(batches[6:], batches[:6], rtol=0, atol=atol)
    ours, stock = metrics_of(tmp_path / "ours"), metrics_of(tmp_path / "stock")
    assert ours["epoch_losses"] == pytest.approx(stock["epoch_losses"], rel=1e-3)
    assert (stock["backend"], stock.keys(), stock["seconds"].keys()) == ("stock", ours.keys(), ours["seconds"].keys())
    assert all(stock["seconds"].values())


@pytest.mark.parametrize("mode", [[], ["--stock"]])
def test_amp_rounds_but_trains_alike(data, tmp_path, mode):
    for name, flags in (("full", []), ("amp", ["--amp"])):
        assert train(data, tmp_path / name, "--patch-size", "12", "8", "8", *mode, *flags, epochs=2) == 0
    full, amp = (metrics_of(tmp_path / name)["epoch_losses"] for name in ("full", "amp"))
    assert full != amp == pytest.approx(full, rel=0.05)
    assert torch.bfloat16 not in {tensor.dtype for tensor in checkpoint_of(tmp_path / "amp")["model"].values()}


@given(st.lists(st.integers(1, 30), min_size=1, max_size=12), st.integers(1, 6))
def test_ranks_take_equal_steps_whatever_the_sizes_of_their_cases(counts, ranks):
    epochs = [epoch_cases(counts, rank, ranks) for rank in range(ranks)]
    assert len({len(epoch) for epoch in epochs}) == 1
    for case, count in enumerate(counts):
        assert epochs[case % ranks].count(case // ranks) >= count
    assert ranks > 1 or len(epochs[0]) == sum(counts)


@pytest.mark.parametrize("metric", [DiceMetric, monai.metrics.DiceMetric])
@pytest.mark.parametrize(
    ("labels", "expected"),
    [
        (Labels({(1,): "a", (5,): "b", (9,): "c"}), [(2 / 3 + 1) / 2, 0.5, None]),
        (Labels({(1,): "a"}, ignored=5), [(2 / 3 + 1) / 2]),
        (Labels({(1, 5): "both", (5,): "b"}), [(0.5 + 2 / 3) / 2, 0.5]),
    ],
)
def test_dice_counts_only_the_cases_that_hold_a_class(metric, labels, expected):
    truths, predictions = np.array([[1, 1, 0, 0], [1, 2, 2, 2]]), np.array([[1, 0, 2, 0], [1, 2, 0, 0]])
    channels = np.arange(1, len(labels.regions) + 1)[:, None, None]
    logits = [np.where(found == channels, 1, -1).astype(np.float32) for found in predictions]
    cases = [Case("", image, truth[None, None], 0) for image, truth in zip(logits, truths, strict=True)]
    task = Task("", "", labels, [], cases, [], [])
    for options in ({}, metric_options(labels)):
        assert validate(Job(), task, torch.nn.PReLU(), (1, 4), metric(**options))[0] == pytest.approx(expected)


def test_laps_on_a_gpu_wait_only_when_they_are_read(monkeypatch):
    milliseconds, waits = iter([0, 500, 2500, 2750, 3750]), []

    class Event:
        def __init__(self, enable_timing):
            assert enable_timing

        def record(self, stream):
            self.time = next(milliseconds)

        def synchronize(self):
            waits.append(self.time)

        def elapsed_time(self, end):
            assert end.time <= waits[-1]
            return end.time - self.time

    monkeypatch.setattr(torch.cuda, "Event", Event)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda device: None)
    stopwatch = Stopwatch(torch.device("cuda"))
    for phase in ("data", "model", "data"):
        stopwatch.lap(phase)
    assert waits == []
    assert stopwatch.seconds == {"data": 0.75, "model": 2}
    stopwatch.lap("model")
    assert stopwatch.seconds == {"data": 0.75, "model": 3}


def test_the_demo_holds_out_a_coronal_slab(tmp_path):
    task = read_demo(tmp_path, Job(), Options())
    assert (tmp_path / "demo_data/imagesTs/coronal_slab.nii.gz").is_file()
    (slab,) = task.held_out
    assert np.array_equal(slab.label, slab.label[:, ::-1])  # it spans both mirrored hemispheres
    assert set(np.unique(slab.label)) == {0, 1, 2}
    seen = {case.label[0, :, y].tobytes() for case in task.training for y in range(case.label.shape[2])}
    assert not any(slab.label[0, :, y].tobytes() in seen for y in range(slab.label.shape[2]))


@pytest.mark.slow
def test_a_resumed_demo_of_version_0_1_has_its_slabs_standardised_together(tmp_path):
    task = read_demo(tmp_path, Job(), Options(plan=Plan()))
    images = [case.image for case in (*task.training, *task.held_out)]
    assert (task.plan, len({image.min() for image in images})) == (Plan(), 1)
    together = np.concatenate(images, 2)  # all but the margins
    assert (together.mean(), together.std()) == pytest.approx((0, 1), abs=0.03)


@pytest.mark.slow
def test_the_demo_reaches_its_score(tmp_path):
    done = forks.python("-m", "fastcore", "train", "--out", tmp_path, "--device", "cpu")
    assert "easy task" in done.stdout
    assert "warning" not in done.stderr
    assert metrics_of(tmp_path)["backend"] == "cpp"
    assert metrics_of(tmp_path)["mean_dice"] >= 0.85
