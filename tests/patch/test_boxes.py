import pickle

import pytest
import torch
from monai.apps.detection.utils.ATSS_matcher import ATSSMatcher
from monai.apps.detection.utils.box_selector import BoxSelector
from monai.data import MetaTensor, box_utils
from monai.data.box_utils import box_iou
from monai.losses import BoxGIoULoss

from fastcore import patch
from tests.patch.comparing import same_as_stock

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


def boxes():
    corners = 8 * torch.rand(20, 3)
    return torch.cat([corners, corners + 2 + 6 * torch.rand(20, 3)], 1)


@pytest.mark.parametrize("name", CALLS)
@pytest.mark.parametrize("wrap", [torch.clone, torch.Tensor.numpy, MetaTensor])
def test_a_box_function(calls, name, wrap):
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


def test_monais_own_uses_are_reached_through_default_arguments_and_imports():
    def program():
        found = boxes().requires_grad_()
        loss = BoxGIoULoss()(found, boxes())
        selected = BoxSelector().select_boxes_per_image([boxes()], [torch.randn(20, 2)], (12, 12, 12))
        return torch.autograd.grad(loss, found), selected, ATSSMatcher()(boxes()[:2], boxes(), [20], 1)

    assert {"box_pair_giou", "batched_nms", "box_iou"} <= same_as_stock(program).replaced.keys()


def test_a_function_pickles_as_before():
    before = pickle.dumps(BoxSelector())
    patch.install()
    assert pickle.dumps(BoxSelector()) == before
