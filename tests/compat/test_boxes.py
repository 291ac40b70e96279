"""The box functions survive the rebinding of MONAI's names, although they do not import MONAI to bind its own."""

import warnings

import pytest
import torch
from monai.data import box_utils
from torch.testing import assert_close

from fastcore import boxes
from tests.boxes.samples import corners

STOCK = {name: getattr(box_utils, name) for name in boxes.__all__ if hasattr(box_utils, name)}


class Doubled(box_utils.BoxMode):
    def boxes_to_corners(self, boxes):
        return (boxes / 2).split(1, -1)

    def corners_to_boxes(self, corners):
        return torch.cat(corners, -1) * 2


class OwnCorners(box_utils.CornerCornerModeTypeA):
    pass


@pytest.fixture
def rebind(monkeypatch):
    return lambda: [monkeypatch.setattr(box_utils, name, getattr(boxes, name)) for name in STOCK]


def outcome(function, *arguments):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        return function(*arguments), any("must be non-negative" in str(warning.message) for warning in caught)


@pytest.mark.parametrize("dtype", [torch.float32, torch.int32])
@pytest.mark.parametrize("inverted", [False, True])
@pytest.mark.parametrize("modes", [(Doubled, "xywh"), (None, Doubled()), (Doubled, Doubled), (OwnCorners, None)])
def test_a_custom_mode_gives_monais_result_and_warning(rebind, modes, inverted, dtype):
    given = corners(5, axes=3).roll(3 * inverted, 1).to(dtype)
    expected = outcome(STOCK["convert_box_mode"], given, *modes)
    rebind()
    assert_close(outcome(box_utils.convert_box_mode, given, *modes), expected, rtol=0, atol=0)


def test_nms_still_recognises_the_stock_iou(rebind, calls):
    given, scores = corners(30), torch.rand(30)
    expected = STOCK["non_max_suppression"](given, scores, 0.1)
    rebind()
    assert_close(box_utils.non_max_suppression(given, scores, 0.1, box_overlap_metric=STOCK["box_iou"]), expected)
    assert calls == [("cpp", "suppress")]
