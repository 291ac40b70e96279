"""The train command's networks, its best weights, its caches, and its use of memory."""

import tracemalloc

import monai.networks.nets
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from monai.transforms import ClassesToIndices

from fastcore.cli.common import memory as _memory
from fastcore.cli.common.job import Job
from fastcore.cli.scans.labels import Labels
from fastcore.cli.stored_run.loading import load_run
from fastcore.cli.stored_run.networks import network_arguments, network_stride
from fastcore.cli.train import loop as _loop
from fastcore.cli.train.cases import reading as _files
from fastcore.cli.train.cases import survey as _survey
from fastcore.cli.train.cases.task import Case, Task
from fastcore.cli.train.patches import cache as _case_cache
from fastcore.cli.train.patches import centres as _centres
from fastcore.cli.train.validation import metric_options, validate
from fastcore.metrics import DiceMetric
from tests.cli.runs import assert_same_run, checkpoint_of, edit, metrics_of, train
from tests.support import decathlon, save

CLASSES = {"unet": "UNet", "segresnet": "SegResNet", "dynunet": "DynUNet"}


@pytest.fixture
def data(tmp_path):
    return decathlon(tmp_path / "data", shape=(16, 18))


@pytest.mark.parametrize("model", CLASSES)
@pytest.mark.parametrize("size", ["small", "medium", "large"])
def test_every_network_takes_its_smallest_patch(model, size):
    with torch.device("meta"):
        network = getattr(monai.networks.nets, CLASSES[model])(**network_arguments(model, size, 3, 2, 5))
        assert network(torch.empty(1, 2, *[2 * network_stride(size)] * 3)).shape[1:3] == (5, 2 * network_stride(size))


@pytest.mark.parametrize(("model", "activation"), [("segresnet", "sigmoid"), ("dynunet", "softmax")])
def test_other_networks_learn_and_load_without_fastcore(data, tmp_path, model, activation):
    flags = ("--model", model, "--activation", activation, "--patch-size", "8", "--augment", "none")
    assert train(data, tmp_path / "out", *flags, epochs=12) == 0
    assert metrics_of(tmp_path / "out")["mean_dice"] > 0.85
    best = torch.load(tmp_path / "out/best.pt", weights_only=True)
    getattr(monai.networks.nets, CLASSES[model])(**best["config"]["network"]).load_state_dict(best["model"])
    assert len(best["config"]["classes"]) == best["config"]["network"]["out_channels"]


def test_the_default_network_learns_among_many_classes_at_a_cost_in_proportion(data, tmp_path):
    edit(data, lambda listing: listing["labels"].update({str(value): "part" for value in range(3, 41)}))
    assert train(data, tmp_path / "out", "--patch-size", "8", "--augment", "none", "--lr", "0.03", epochs=20) == 0
    assert metrics_of(tmp_path / "out")["mean_dice"] > 0.7
    networks = (monai.networks.nets.UNet(**network_arguments("unet", "small", 3, 1, n)) for n in (40, 80, 120))
    assert np.diff([sum(each.numel() for each in network.parameters()) for network in networks], 2) == 0


def test_best_pt_has_the_weights_that_scored_highest(data, tmp_path, monkeypatch, capsys):
    scores, weights, out = iter([0.2, 0.9, 0.5]), [], tmp_path / "out"

    def scripted(job, task, model, *rest):
        weights.append({name: tensor.clone() for name, tensor in model.state_dict().items()})
        return [next(scores), None], validate(job, task, model, *rest)[1]

    with monkeypatch.context() as patch:
        patch.setattr(_loop, "validate", scripted)
        assert train(data, out, "--val-every", "2", epochs=5) == 0
    torch.testing.assert_close(load_run(out).network.state_dict(), weights[1], rtol=0, atol=0)
    torch.testing.assert_close(checkpoint_of(out)["model"], weights[2], rtol=0, atol=0)
    metrics = metrics_of(out)
    assert [each["epoch"] for each in metrics["validations"]] == [2, 4, 5]
    assert (metrics["mean_dice"], metrics["best"]["mean_dice"]) == (0.5, 0.9)
    assert "best.pt is from epoch 4" in capsys.readouterr().out

    assert train(data, tmp_path / "once", "--val-every", "9", epochs=5) == 0  # validating does not change the training
    assert metrics_of(tmp_path / "once")["epoch_losses"] == metrics["epoch_losses"]

    monkeypatch.setattr(_loop, "validate", lambda *_: (_ for _ in ()).throw(KeyboardInterrupt))
    assert train(data, out, "--overwrite") == 130
    assert {path.name for path in out.iterdir()} == {"checkpoint.pt"}  # not the earlier run's best.pt


@pytest.mark.parametrize("mode", [[], ["--stock"]])
def test_data_that_does_not_fit_trains_alike_from_disk(data, tmp_path, monkeypatch, capsys, mode):
    assert train(data, tmp_path / "memory", *mode, epochs=2) == 0
    assert "on disk" not in capsys.readouterr().out
    monkeypatch.setattr(_case_cache, "available_bytes", lambda: 5000)
    monkeypatch.setattr("sys.stderr.isatty", lambda: True)
    assert train(data, tmp_path / "disk", *mode, epochs=2) == 0
    printed = capsys.readouterr()
    assert "on disk" in printed.out
    assert "caching:" in printed.err
    assert "warning" not in printed.err
    assert_same_run(tmp_path / "disk", tmp_path / "memory")
    assert not (tmp_path / "disk/fastcore_cache").exists()
    assert train(data, tmp_path / "refused", "--cache", "memory") == 1
    assert "drop --cache memory" in capsys.readouterr().err


@pytest.mark.parametrize("mode", [[], ["--stock"]])
def test_a_kept_cache_is_reused_until_a_case_or_the_plan_changes(data, tmp_path, mode):
    def entries():
        return {(path, path.stat().st_mtime_ns) for path in tmp_path.glob("kept/*")}

    def cases_prepared(*flags):
        before = entries()
        assert train(data, tmp_path / "out", "--overwrite", "--cache-dir", str(tmp_path / "kept"), *mode, *flags) == 0
        return len(entries() - before)

    assert [cases_prepared(), cases_prepared("--lr", "0.1"), cases_prepared("--window", "0", "9")] == [4, 0, 4]
    save(data / "imagesTr/case_2.nii.gz", np.ones((16, 18), np.float32))
    assert cases_prepared() >= 1


@pytest.mark.parametrize(
    ("owner", "name", "advice"),
    [
        (_survey, "nonzero_box", "out of memory while reading"),
        (_files, "number_labels", "while preparing the cases; pass --cache disk"),
        (_loop.Trainer, "_step", "while training; lower --batch-size"),
        (DiceMetric, "__call__", "while validating; pass a larger --spacing"),
    ],
)
@pytest.mark.parametrize("library", [np, torch])
def test_running_out_of_memory_says_what_to_change(tmp_path, monkeypatch, capsys, owner, name, advice, library):
    monkeypatch.setattr(owner, name, lambda *_: library.empty(2**55))
    assert train(decathlon(tmp_path / "data", shape=(16, 18), cases=2), tmp_path / "out") == 1
    lines = capsys.readouterr().err.splitlines()
    assert advice in lines[-1]
    assert len(lines) == (3 if owner is _survey else 1)  # which lists both cases


def test_free_memory_is_within_a_containers_limit_and_shared_by_the_ranks(monkeypatch):
    monkeypatch.setattr("sys.platform", "other")
    free = _memory.available_bytes()
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "100")
    assert 0 < _memory.available_bytes() < free / 10
    monkeypatch.undo()
    monkeypatch.setattr(_memory, "_cgroup_limits", lambda: [2**62, 1])
    assert _memory.available_bytes() == 0 or _memory.sys.platform != "linux"


@given(st.integers(0, 99), st.sampled_from([2, 7, 300]), st.sampled_from([2, 30, 2000]), st.sampled_from([50, 2**20]))
def test_patch_centres_are_monais(seed, classes, most, chunk):
    label = (np.random.default_rng(seed).random((1, 9, 8, 7)) ** 3 * (classes - 1)).round().astype(np.int16)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(_centres, "_CHUNK", chunk)
        found = _centres.class_indices(label, classes + 1, most)
    expected = ClassesToIndices(classes + 1, max_samples_per_class=most)(label)
    assert [each.tolist() for each in found] == [each.tolist() for each in expected]


def test_validating_117_classes_takes_one_count_and_no_array_per_class(calls):
    labels = Labels({(value,): str(value) for value in range(1, 118)})
    truth = np.random.default_rng(0).integers(0, 118, (1, 64, 32, 32), np.uint8)
    network = torch.nn.Conv3d(1, 117, 1)  # its largest logit is that of the class that the image holds
    with torch.no_grad():
        network.weight[:, 0, 0, 0, 0], network.bias[:] = 2 * torch.arange(1, 118), -(torch.arange(1, 118) ** 2)
    task = Task("", "", labels, [], [Case("", truth.astype(np.float32), truth, 0)], [], [])
    metric = DiceMetric(**metric_options(labels))
    tracemalloc.start()
    scores, _ = validate(Job(), task, network, (16, 16, 16), metric)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert scores == [1] * 117
    assert peak < 30 * truth.size
    assert [name for _, name in calls].count("count") == 1
