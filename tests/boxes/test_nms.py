"""Non-maximum suppression, against MONAI."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from monai.data import box_utils as stock

from fastcore import boxes as fast
from fastcore._compat import releases
from fastcore._ops.nms import reference
from tests.boxes.samples import array_layouts, corners, layouts


@pytest.mark.parametrize("axes", [2, 3])
@pytest.mark.parametrize(("limit", "most"), [(0.2, -1), (0.0, 0), (0.1, 7), (-0.1, -1), (1.0, 1000)])
def test_it_keeps_what_monai_keeps(backend, monkeypatch, axes, limit, most):
    monkeypatch.setattr(reference, "_BLOCK", 40)
    boxes, scores = corners(90, axes=axes, extent=50).to(backend.device), torch.randn(90).to(backend.device)
    kept = fast.non_max_suppression(boxes, scores, limit, most)
    torch.testing.assert_close(kept, stock.non_max_suppression(boxes, scores, limit, most))
    assert backend.ran() == ["suppress"]


@given(
    count=st.integers(1, 300),
    extent=st.sampled_from([3, 30, 300]),
    limit=st.sampled_from([0, 0.1, 0.2, 0.25, 0.3, 1 / 3, 0.5]),
    dtype=st.sampled_from([torch.float32, torch.float64]),
    giant=st.booleans(),
)
@pytest.mark.skipif(not releases.SINCE_1_6_0, reason="this MONAI leaves the order of ties open")
def test_whole_numbers_with_tied_scores_and_overlaps_at_the_threshold(count, extent, limit, dtype, giant):
    low = torch.stack([torch.randint(-extent, extent, (count,)), torch.randint(3, (count,))], 1)
    boxes = torch.cat([low, low + torch.randint(6, low.shape)], 1).to(dtype)
    boxes[0, 2] += giant * extent
    scores, labels = torch.randint(-2, 3, (count,)) * torch.randn(count).sign(), torch.randint(3, (count,))
    assert torch.equal(*(module.non_max_suppression(boxes, scores, limit) for module in (fast, stock)))
    boxes = (boxes + extent).float()  # MONAI keeps labels apart only for positive coordinates
    assert torch.equal(*(module.batched_nms(boxes, scores, labels, limit) for module in (fast, stock)))


def test_many_boxes_of_all_sizes(calls):
    boxes, scores = torch.cat([corners(2500, extent=900), corners(40, extent=900, side=600)]), torch.rand(2540)
    expected = reference.suppress(boxes, scores, None, 0.01, 9999)
    assert torch.equal(fast.non_max_suppression(boxes, scores, 0.01), expected)


def test_a_chain_in_which_each_box_suppresses_the_next(backend):
    boxes = torch.tensor([[i, 0, i + 2, 1.0] for i in range(30)], device=backend.device)
    assert fast.non_max_suppression(boxes, -boxes[:, 0], 0.2).tolist() == list(range(0, 30, 2))


def test_labels_stay_apart_whatever_the_coordinates(backend):
    boxes = torch.tensor([[-9.0, -9, -5, -5]] * 4, device=backend.device) / 8
    labels = torch.tensor([0, 2**40, 2**40 + 1, 2**40], device=backend.device)
    assert fast.batched_nms(boxes, [4, 3, 2, 1], labels, 0.5).tolist() == [0, 1, 2]


def test_integer_boxes_do_not_round_the_scores():
    assert fast.non_max_suppression(np.array([[0, 0, 4, 4]] * 2), np.array([0.2, 0.9]), 0.5).tolist() == [1]


@pytest.mark.skipif(not releases.SINCE_1_6_0, reason="this MONAI leaves the order of ties open")
def test_nan_scores_come_first_as_in_monai(backend):
    boxes, scores = corners(40, extent=30).to(backend.device), torch.rand(40).to(backend.device)
    scores[::7], scores[1], scores[2], scores[3] = torch.nan, torch.inf, -torch.inf, -torch.tensor(torch.nan)
    assert torch.equal(*(module.non_max_suppression(boxes, scores, 0.3) for module in (fast, stock)))


NOT_FINITE = [
    [torch.nan] * 4,
    [0, 0, 9, torch.nan],
    [-torch.inf, 0, torch.inf, 9],
    [torch.inf, 0, 1, 1],
    [0, 0, -torch.inf, 1],
]


@pytest.mark.parametrize("odd", NOT_FINITE)
def test_no_measure_sees_a_box_that_is_not_finite(odd):
    boxes, scores = torch.tensor([odd, [0, 0, 1, 1], odd, [0, 0, 1, 1], [5, 5, 6, 6]]), torch.arange(5, 0, -1)
    assert fast.non_max_suppression(boxes, scores, 0.5, -1, fast.box_giou).tolist() == [0, 1, 2, 4]


@pytest.mark.parametrize("odd", [*NOT_FINITE, [0, 0, 3e38, 9]])
def test_a_box_that_is_not_finite_overlaps_nothing(backend, odd):
    boxes, scores = corners(70).to(backend.device), torch.rand(70).to(backend.device)
    expected = (stock.non_max_suppression(boxes[2:], scores[2:], 0.0) + 2).tolist()
    boxes[:2], scores[:2] = torch.tensor(odd), 2
    assert fast.non_max_suppression(boxes, scores, 0.0).tolist() == [0, 1, *expected]
    assert fast.non_max_suppression(boxes[:2], scores[:2], 0.0).tolist() == [0, 1]


def test_other_measures(calls):
    boxes, scores, labels = corners(60, axes=3, extent=20), torch.rand(60), torch.randint(2, (60,))
    for ours in (fast.box_giou, stock.box_giou, lambda a, b: stock.box_giou(a.numpy(), b.numpy())):
        expected = stock.non_max_suppression(boxes, scores, -0.1, 9, stock.box_giou)
        assert torch.equal(fast.non_max_suppression(boxes, scores, -0.1, 9, ours), expected)
        expected = stock.batched_nms(boxes, scores, labels, 0.05, -1, stock.box_giou)
        assert torch.equal(fast.batched_nms(boxes, scores, labels, 0.05, -1, ours), expected)
    calls.clear()
    fast.non_max_suppression(boxes, scores, 0.1, box_overlap_metric=stock.box_iou)
    assert [function for _, function in calls] == ["suppress"]


def test_layouts_containers_and_empty_input():
    boxes, scores = corners(30, dtype=torch.float64, extent=20), torch.rand(30, 2)[:, 0]
    expected = stock.non_max_suppression(boxes, scores, 0.3)
    for name, other in layouts(boxes.float()).items():
        assert torch.equal(fast.non_max_suppression(other, scores.double()[:, None], 0.3), expected), name
    for name, other in array_layouts(boxes.numpy()).items():
        np.testing.assert_array_equal(fast.non_max_suppression(other, scores, 0.3), expected.numpy(), name, strict=True)
    torch.testing.assert_close(fast.batched_nms(torch.empty(0, 6), [], [], 0.5), torch.empty(0, dtype=torch.int64))
    assert fast.non_max_suppression([0, 0, 1, 1], 0.9, 0.5).tolist() == [0]


def test_bad_input(backend):
    boxes, scores = corners(3).to(backend.device), torch.rand(3)
    for call, message in [
        (lambda: fast.non_max_suppression(boxes, scores[:2], 0.5), r"scores should have same length.*\(2,\)"),
        (lambda: fast.batched_nms(boxes, scores, [1], 0.5), "labels should have same length"),
        (lambda: fast.non_max_suppression(boxes[None], scores, 0.5), "flatten them"),
        (lambda: fast.non_max_suppression(boxes, scores, torch.nan), "got NaN"),
        (lambda: fast.non_max_suppression(boxes.roll(2, 1), scores, 0.5), "non-negative"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
