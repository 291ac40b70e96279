import pickle

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from monai.apps.detection.transforms.array import BoxToMask, ClipBoxToImage, MaskToBox
from monai.apps.detection.utils.ATSS_matcher import ATSSMatcher
from monai.apps.detection.utils.box_selector import BoxSelector
from monai.data import MetaTensor, box_utils
from monai.data.box_utils import box_iou
from monai.losses import BoxGIoULoss

from fastcore import patch
from fastcore._compat import releases
from fastcore._targets.monai.boxes import HAS_TORCHS_GRADIENT_AT_TIES
from tests.patch.comparing import patched, same_as_stock

CALLS = {
    "box_area": lambda b: box_utils.box_area(b),
    "box_iou": lambda b: box_iou(boxes1=b, boxes2=b[:5]),
    "box_giou": lambda b: box_utils.box_giou(b, b[:5]),
    "box_pair_giou": lambda b: box_utils.box_pair_giou(b[:5], b[5:10]),
    "clip_boxes_to_image": lambda b: box_utils.clip_boxes_to_image(b, (9, 9, 9)),
    "convert_box_mode": lambda b: box_utils.convert_box_to_standard_mode(b, "xyzwhd"),
    "non_max_suppression": lambda b: box_utils.non_max_suppression(b, b[:, 0], 0.2),
    "batched_nms": lambda b: box_utils.batched_nms(b, b[:, 0], b[:, 1] > 4, 0.2),
}
OVERLAPS = (box_iou, box_utils.box_giou, box_utils.box_pair_giou)


def boxes():
    corners = 8 * torch.rand(20, 3)
    return torch.cat([corners, corners + 2 + 6 * torch.rand(20, 3)], 1)


@pytest.mark.parametrize("name", CALLS)
@pytest.mark.parametrize("wrap", [torch.clone, torch.Tensor.numpy, MetaTensor])
def test_a_box_function(calls, name, wrap):
    if (name, wrap) == ("batched_nms", torch.Tensor.numpy) and not releases.SINCE_1_6_1:
        pytest.skip("this MONAI's batched_nms fails on NumPy arrays")
    assert same_as_stock(lambda: CALLS[name](wrap(boxes())), check=True).replaced == {name: 1}
    assert {backend for backend, _ in calls} == {"cpp"}


@pytest.mark.parametrize("name", CALLS)
@pytest.mark.parametrize(
    "change", [torch.Tensor.long, torch.Tensor.half, lambda b: b[:0], lambda b: b.fill_diagonal_(torch.nan)]
)
def test_unusual_boxes_give_monais_result_or_error(name, change):
    def program():
        try:
            return CALLS[name](change(boxes()))
        except (ValueError, RuntimeError) as error:
            return type(error)

    same_as_stock(program)


@settings(max_examples=10)
@given(
    seed=st.integers(0, 1000),
    axes=st.sampled_from([2, 3]),
    dtype=st.sampled_from([torch.float32, torch.float64]),
    wrap=st.sampled_from([torch.clone, torch.Tensor.numpy]),
)
@pytest.mark.filterwarnings("ignore:Given boxes has invalid values")
def test_results_are_monais_to_the_bit(seed, axes, dtype, wrap):
    def program():
        torch.manual_seed(seed)
        low, size = 30 * torch.rand(2, 40, axes, dtype=dtype)
        b = wrap(torch.cat([low - 10, low - 9 + size], 1))
        # Rounding ties some of these scores, and shifting the boxes by such labels rounds them.
        scores, labels = 1 + 1e-6 * torch.rand(40, dtype=torch.float64), torch.randint(3, (40,)) ** 20
        modes = ["xyxy", "xxyy", "xyxyzz", "xywh", "ccwh"]
        return [
            box_utils.box_area(b),
            *(f(b, b[::-1].copy() if wrap is not torch.clone else b.flip(0)) for f in OVERLAPS),
            box_utils.clip_boxes_to_image(b, (20, 25, 17)[:axes]),
            *(box_utils.convert_box_mode(b, source, target) for source in modes for target in modes),
            box_utils.non_max_suppression(b, scores, 0.1),
            box_utils.batched_nms(torch.as_tensor(b), scores, labels.clamp(max=1), 0.1),
            box_utils.batched_nms(torch.as_tensor(b), scores, labels, 0.1),
        ]

    report = same_as_stock(program, 0)
    left = {"batched_nms"} if dtype is torch.float64 else set()
    assert (report.replaced.keys(), report.fallbacks.keys()) == (CALLS.keys() - left, left)


def test_a_corner_on_a_voxel_boundary_stays_there():
    def program():
        box = torch.tensor([[10 - 1e-7, 4, 4, 18, 12, 12]], dtype=torch.float64)
        box, label = ClipBoxToImage(remove_empty=True)(box, torch.tensor([0]), (24, 24, 24))
        return MaskToBox()(BoxToMask()(box, label, (24, 24, 24)))[0].tolist()

    assert patched(program)[0] == [[10, 4, 4, 18, 12, 12]]


def test_boxes_may_be_overwritten_before_the_gradient_of_their_areas():
    def program():
        found = boxes().requires_grad_()
        areas = box_utils.box_area(found)
        found.detach().zero_()
        return torch.autograd.grad(areas.sum(), found)

    assert same_as_stock(program).replaced == {"box_area": 1}


def test_monais_code_runs_without_a_kernel_or_with_other_constants(monkeypatch):
    report = same_as_stock(lambda: box_utils.clip_boxes_to_image(boxes().to("meta"), (9, 9, 9), False)[0].shape)
    assert report.fallbacks == {"clip_boxes_to_image": ["no compiled kernel runs on meta"]}
    assert same_as_stock(lambda: box_utils.clip_boxes_to_image(boxes(), (9.5, 9, 9)), 0).replaced == {}
    monkeypatch.setattr(box_utils, "TO_REMOVE", 1.0)
    assert same_as_stock(lambda: box_utils.box_area(boxes()), 0).replaced == {}


def test_monais_own_uses_are_reached_through_default_arguments_and_imports():
    def program():
        found = boxes().requires_grad_()
        loss = BoxGIoULoss()(found, boxes())
        selected = BoxSelector().select_boxes_per_image([boxes()], [torch.randn(20, 2)], (12, 12, 12))
        return torch.autograd.grad(loss, found), selected, ATSSMatcher()(boxes()[:2], boxes(), [20], 1)

    losses = ["box_pair_giou"] * HAS_TORCHS_GRADIENT_AT_TIES
    assert {*losses, "batched_nms", "box_iou"} <= same_as_stock(program).replaced.keys()


def test_a_function_pickles_as_before():
    before = pickle.dumps(BoxSelector())
    patch.install()
    assert pickle.dumps(BoxSelector()) == before


def test_the_gradient_of_boxes_that_just_touch_is_this_torchs():
    def program():
        boxes = torch.tensor([[0.0, 0, 2, 2], [2, 0, 4, 2], [1, 1, 0, 3]], requires_grad=True)
        total = box_iou(boxes[:1], boxes[1:2]).sum() + box_utils.convert_box_mode(boxes[2:], "xywh").sum()
        return torch.autograd.grad(total, boxes)

    assert ("box_iou" in same_as_stock(program).replaced) == HAS_TORCHS_GRADIENT_AT_TIES
