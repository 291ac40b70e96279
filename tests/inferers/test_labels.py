import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from monai.data import MetaTensor, decollate_batch, list_data_collate
from monai.inferers import sliding_window_inference as stock_inference
from torch.testing import assert_close
from torch.utils._pytree import tree_map

from fastcore._targets.monai.sliding_window import stitching
from fastcore._targets.monai.sliding_window.windows import Grid
from fastcore.inferers import _labels, sliding_window_labels
from tests.inferers.predictors import STRUCTURED, jobs, logits, resized


def argmax(values):
    return values.argmax(1, keepdim=True).byte()


@given(jobs())
def test_the_labels_are_the_argmax_of_monais_result(backend, job):
    inputs, options = job[0].to(backend.device), job[1]
    assert_close(sliding_window_labels(inputs, **options), argmax(stock_inference(inputs, **options)))
    assert set(backend.ran()) == {"add_windows", "argmax"}


@given(jobs(), st.integers(0, 2))
def test_a_slab_along_any_axis_gives_the_same(backend, monkeypatch, job, axis):
    inputs, options = job
    inputs = inputs.to(backend.device).mul(2).round()  # with equal weights: many ties, and sums that no order changes
    options = options | {"mode": "constant"}
    monkeypatch.setattr(_labels, "_slab_axis", lambda grid: axis % len(grid.roi_size))
    blended = stock_inference(inputs, **options)
    assert_close(sliding_window_labels(inputs, **options), argmax(blended))
    assert_close(sliding_window_labels(inputs, **options, threshold=1), (blended >= 1).byte())


@pytest.mark.parametrize(
    ("size", "roi_size", "axis"),
    [
        ((192, 192, 570), 64, 2),
        ((192, 570, 192), 64, 1),
        ((300, 300, 320), 96, 0),
        ((512, 512, 300), (256, 256, 32), 2),
        ((40, 40, 200), 32, 0),
    ],
)
def test_the_first_axis_is_left_only_to_save_much_memory(size, roi_size, axis):
    assert _labels._slab_axis(Grid(torch.empty(1, 1, *size, device="meta"), roi_size, 0.25, 1)) == axis


def test_only_a_slab_of_logits_is_held(monkeypatch):
    shapes, add_windows = set(), stitching.add_windows
    monkeypatch.setattr(
        stitching, "add_windows", lambda sums, *rest: (shapes.add(sums.shape), add_windows(sums, *rest))
    )
    monkeypatch.setattr(_labels, "SMALL_SLAB_VOXELS", 0)
    arguments = (torch.randn(2, 1, 10, 12, 70), 8, 4, logits, 0.5, "gaussian")
    assert_close(sliding_window_labels(*arguments), argmax(stock_inference(*arguments)))
    assert shapes == {(3, 10, 12, 8)}


@pytest.mark.parametrize("size", [(24, 40), (9, 24, 16)])
@pytest.mark.parametrize("kind", STRUCTURED)
def test_each_output_gets_its_labels(kind, size):
    arguments = (torch.randn(2, 1, *size), 16, 3, STRUCTURED[kind], 0.5, "gaussian")
    assert_close(sliding_window_labels(*arguments), tree_map(argmax, stock_inference(*arguments)))


def test_windows_that_coincide_at_a_lower_resolution():
    arguments = (torch.randn(1, 1, 13, 13), 8, 3, lambda x: resized(x, 0.25), 0.8)
    assert_close(sliding_window_labels(*arguments), argmax(stock_inference(*arguments)))


@pytest.mark.parametrize(
    ("dtype", "options"),
    [
        (torch.float64, {}),
        (torch.bfloat16, {}),
        (torch.float32, {"process_fn": lambda outputs, windows, weights: ([-outputs[0]], weights)}),
    ],
)
def test_rare_options(dtype, options):
    arguments = (torch.randn(2, 1, 12, 20, dtype=dtype), 8, 2, logits, 0.5, "gaussian")
    assert_close(sliding_window_labels(*arguments, **options), argmax(stock_inference(*arguments, **options)))


@pytest.mark.parametrize(("threshold", "level"), [(None, 0.5), (0.8, 0.8)])
def test_masks_after_a_sigmoid(threshold, level):
    arguments = (torch.randn(2, 1, 12, 20), 8, 2, logits, 0.5, "gaussian")
    masks = sliding_window_labels(*arguments, sigmoid=True, threshold=threshold)
    assert_close(masks, (stock_inference(*arguments).sigmoid() >= level).byte())


def test_more_than_256_classes_get_int16():
    labels = sliding_window_labels(torch.ones(1, 1, 9), 4, 2, lambda x: x * torch.arange(300)[:, None])
    assert_close(labels, torch.full((1, 1, 9), 299, dtype=torch.int16))


def test_the_labels_keep_the_metadata_and_need_no_no_grad():
    scans = [MetaTensor(torch.randn(1, 12, 16), torch.eye(3) * scale, {}, [{"class": "Flip"}]) for scale in (2, 3)]
    labels = sliding_window_labels(list_data_collate(scans), 8, 2, torch.nn.Conv2d(1, 3, 1))
    assert labels.dtype == torch.uint8
    for found, scan in zip(decollate_batch(labels), scans, strict=True):
        assert torch.equal(found.affine, scan.affine)
        assert found.applied_operations == scan.applied_operations


def test_mistakes_with_sigmoid_outputs_are_named():
    arguments = (torch.randn(1, 1, 12), 8, 2, torch.neg)
    with pytest.warns(UserWarning, match="one channel.*sigmoid=True") as caught:
        sliding_window_labels(*arguments)
    assert caught[0].filename == __file__
    with pytest.raises(ValueError, match="from 0 to 1; got 50"):
        sliding_window_labels(*arguments, sigmoid=True, threshold=50)
