import copy
import doctest
import weakref

import monai.inferers
import pytest
import torch
from hypothesis import given
from monai.data import MetaTensor, list_data_collate
from monai.inferers import sliding_window_inference as stock_inference
from torch.testing import assert_close

from fastcore import backend as backends
from fastcore import inferers
from fastcore.inferers import SlidingWindowInferer, _labels, _sliding_window, sliding_window_inference
from tests.inferers.predictors import STRUCTURED, jobs, logits, resized

EXACT = {"rtol": 0, "atol": 0}


def compare(inputs, *args, **options):
    found, expected = (run(inputs, *args, **options) for run in (sliding_window_inference, stock_inference))
    assert type(found) is type(expected)
    assert_close(found, expected, **EXACT)
    return found, expected


@given(jobs())
def test_the_result_has_monais_bits(backend, job):
    compare(job[0].to(backend.device), **job[1])
    assert set(backend.ran()) == {"add_windows"}
    if backend.device != "cpu":
        compare(job[0].to(backend.device), **job[1], device="cpu")


@pytest.mark.parametrize("size", [(24, 40), (12, 32, 16), (9, 24)])
@pytest.mark.parametrize("kind", STRUCTURED)
def test_structures_resolutions_and_dtypes(calls, kind, size):
    compare(torch.randn(2, 1, *size), 16, 3, STRUCTURED[kind], 0.5, "gaussian")
    assert set(calls) == {("cpp", "add_windows")}


def test_a_zoom_that_floats_cannot_hold():
    inputs = torch.arange(2.0).repeat_interleave(49)[None, None]
    assert int(49 * (2 / 49)) == 1  # which makes MONAI's windows too short
    found = sliding_window_inference(inputs, 49, 1, lambda x: x[..., :2], overlap=0)
    assert found.tolist() == [[[0, 0, 1, 1]]]


def test_a_full_size_output_may_follow_a_smaller_one():
    inputs, options = torch.randn(1, 1, 16, 24), {"overlap": 0.5, "mode": "gaussian"}
    found = sliding_window_inference(inputs, 8, 2, lambda x: (resized(x, 0.5), logits(x)), **options)
    expected = stock_inference(inputs, 8, 2, lambda x: (logits(x), resized(x, 0.5)), **options)
    assert_close(found, expected[::-1], **EXACT)


@pytest.mark.parametrize("predictor", [logits, STRUCTURED["dictionary"], lambda x: MetaTensor(logits(x))])
def test_metadata_is_monais(predictor):
    scans = [MetaTensor(torch.randn(1, 12, 16), torch.eye(3) * scale, {"name": "scan"}) for scale in (2, 3)]
    results = compare(list_data_collate(scans), 8, 2, predictor, 0.5)
    found, expected = (each["a"] if isinstance(each, dict) else each for each in results)
    assert (found.is_batch, found.meta.keys()) == (expected.is_batch, expected.meta.keys())
    assert torch.equal(found.affine, expected.affine)


@pytest.mark.parametrize("sw_batch_size", [1, 4])
def test_the_predictor_gets_monais_arguments(sw_batch_size):
    inputs, condition, seen = torch.randn(2, 1, 5, 14), torch.randn(2, 1, 5, 14), []

    def predictor(windows, coordinates, extra, *, condition, scale):
        seen.append((windows.tolist(), windows.stride(), coordinates, extra, condition.tolist()))
        return logits(windows + condition * scale)

    options = (0.25, "constant", 0.125, "reflect", 0.0, "cpu", "cpu", False, None, None, None, -1, True)
    compare(inputs, 8, sw_batch_size, predictor, *options, "extra", condition=condition, scale=2)
    assert seen[: len(seen) // 2] == seen[len(seen) // 2 :]


@pytest.mark.parametrize("shape", [(6, 8), (1, 1, 6, 8), (1, 8)])
def test_weights_of_ones_own(calls, shape):
    compare(torch.randn(1, 1, 10, 20), (6, 8), 2, logits, roi_weight_map=torch.rand(shape, dtype=torch.float64) + 0.1)
    assert calls


def test_neither_the_inputs_nor_the_predictions_change():
    inputs = torch.randn(1, 1, 12, 12)
    before = inputs.clone()
    assert_close(sliding_window_inference(inputs, 8, 1, lambda x: x, 0.5, "gaussian"), before)
    assert torch.equal(inputs, before)


@pytest.mark.parametrize("run", [sliding_window_inference, inferers.sliding_window_labels])
def test_a_prediction_is_freed_before_the_next(run):
    made = []

    def predictor(windows):
        assert all(each() is None for each in made)
        made.append(weakref.ref(prediction := logits(windows)))
        return prediction

    run(torch.randn(1, 1, 20, 20), 8, 2, predictor)
    assert len(made) == 5


@pytest.mark.parametrize(
    ("dtype", "options"),
    [
        (torch.float32, {"buffer_steps": 2, "buffer_dim": 0}),
        (torch.float32, {"process_fn": lambda outputs, windows, weights: (outputs, weights * 2)}),
        (torch.float32, {"predictor": lambda x: logits(x).double()}),
        (torch.float64, {}),
        (torch.bfloat16, {}),
        (torch.complex64, {}),
    ],
)
def test_rare_options_run_monais_code(calls, dtype, options):
    compare(torch.randn(1, 1, 12, 20, dtype=dtype), 8, 2, **{"predictor": logits, "mode": "gaussian"} | options)
    assert not calls


def test_with_gradients_each_batch_runs_once(calls):
    inputs = torch.randn(1, 1, 12, 20)
    ours = torch.nn.Sequential(torch.nn.Conv2d(1, 2, 1), torch.nn.BatchNorm2d(2), torch.nn.Dropout())
    theirs = copy.deepcopy(ours)
    for run, model in ((sliding_window_inference, ours), (stock_inference, theirs)):
        torch.manual_seed(0)
        run(inputs, 8, 2, model).square().sum().backward()
    assert_close(ours.state_dict(), theirs.state_dict(), **EXACT)
    assert_close(*([p.grad for p in model.parameters()] for model in (ours, theirs)), **EXACT)
    assert not calls
    with torch.inference_mode(), torch.autocast("cpu"):
        compare(inputs, 8, 2, ours.eval())
    assert calls


@pytest.mark.parametrize("run", [sliding_window_inference, inferers.sliding_window_labels])
def test_windows_and_outputs_go_to_their_devices(run):
    def predictor(windows):
        assert windows.is_meta
        return logits(windows)

    options = {"sw_device": "meta", "device": "meta", "roi_weight_map": torch.ones(8)}
    assert run(torch.rand(1, 1, 12), 8, 1, predictor, **options).is_meta


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize(
    ("place", "sw_device", "device"), [("cuda", None, None), ("cpu", "cuda", None), ("cuda", None, "cpu")]
)
def test_on_a_gpu(place, sw_device, device):
    arguments = (torch.randn(1, 1, 20, 20, device=place), 8, 2, logits, 0.5, "gaussian")
    with backends.use("cuda" if (device or place) == "cuda" else "auto"):  # the cuda backend cannot blend on the host
        _, expected = compare(*arguments, sw_device=sw_device, device=device)
        labels = inferers.sliding_window_labels(*arguments, sw_device=sw_device, device=device)
    assert_close(labels, expected.argmax(1, keepdim=True).byte())


def test_progress_counts_the_batches(capsys):
    sliding_window_inference(torch.rand(1, 1, 20, 20), 8, 2, logits, progress=True)
    assert "5/5" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("options", "keywords"),
    [
        ({"overlap": 0.5, "mode": "gaussian", "cache_roi_weight_map": True}, {}),
        ({"cpu_thresh": 10, "padding_mode": "replicate", "sigma_scale": 0.3, "mode": "gaussian"}, {}),
        ({"buffer_steps": 1, "cval": 3.0}, {"buffer_steps": None, "device": "cpu", "classes": 4}),
    ],
)
def test_the_inferer_is_monais(calls, options, keywords):
    inputs = torch.randn(2, 1, 6, 20)
    ours, theirs = (kind((8, 8), 3, **options) for kind in (SlidingWindowInferer, monai.inferers.SlidingWindowInferer))
    assert isinstance(ours, type(theirs))
    assert_close(ours(inputs, logits, **keywords), theirs(inputs, logits, **keywords), **EXACT)
    assert calls


@pytest.mark.parametrize("run", [sliding_window_inference, inferers.sliding_window_labels])
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"roi_size": (8, 8, 8)}, r"roi_size=\(8, 8, 8\); got \(1, 1, 12, 13\)"),
        ({"overlap": 1}, "overlap must be.*got 1"),
        ({"sw_batch_size": 0}, "sw_batch_size must be at least 1; got 0"),
        ({"inputs": torch.ones(0, 1, 9, 9)}, r"no empty axis.*\(0, 1, 9, 9\)"),
        ({"inputs": torch.ones(1, 1, 9, 9, dtype=torch.int16)}, r"torch.int16; use inputs.float\(\)"),
        ({"roi_weight_map": torch.ones(7, 8)}, r"\(8, 8\); got \(7, 8\)"),
        ({"predictor": lambda x: x[:, 0]}, r"2 spatial axes.*\(2, 8, 8\)"),
        ({"predictor": lambda x: x[:1]}, r"for 2 windows.*\(2, 1, 8, 8\); got \(1, 1, 8, 8\)"),
    ],
)
def test_a_mistake_is_named(run, change, message):
    arguments = {"inputs": torch.ones(1, 1, 12, 13), "roi_size": 8, "sw_batch_size": 2, "predictor": logits}
    with pytest.raises((TypeError, ValueError), match=message):
        run(**arguments | change)


def test_every_name_of_monais_is_there():
    assert {name for name in vars(monai.inferers) if not name.startswith("_")} <= set(vars(inferers))


@pytest.mark.parametrize("module", [_labels, _sliding_window])
def test_the_examples_run(module):
    failed, attempted = doctest.testmod(module)
    assert attempted
    assert not failed
