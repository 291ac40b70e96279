"""Conversions and clipping under MONAI's names, against MONAI."""

import itertools

import numpy as np
import pytest
import torch
from monai.data import box_utils as stock
from monai.utils import BoxModeName
from torch.testing import assert_close

from fastcore import boxes as fast
from tests.boxes.samples import corners, needs_older_clamp

MODES = {2: ["xyxy", "xxyy", "xywh", "ccwh"], 3: ["xyzxyz", "xxyyzz", "xyxyzz", "xyzwhd", "cccwhd"]}


@pytest.mark.parametrize("axes", [2, 3])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.int64])
def test_every_pair_of_modes(backend, axes, dtype):
    standard = corners(19, axes=axes, dtype=dtype).to(backend.device) - 40
    for source, target in itertools.product(MODES[axes], repeat=2):
        boxes = stock.convert_box_mode(standard, None, source)
        result, expected = fast.convert_box_mode(boxes, source, target), stock.convert_box_mode(boxes, source, target)
        assert_close(result, expected, rtol=1.3e-6, atol=1e-5 * dtype.is_floating_point)  # MONAI has sizes in fp32
        assert result.data_ptr() != boxes.data_ptr()
        assert backend.ran() == ["convert"] * (source != target)


@pytest.mark.parametrize("axes", [2, 3])
def test_a_mode_is_a_string_an_enum_a_class_or_an_instance(axes):
    boxes = corners(5, axes=axes).numpy()
    classes = stock.SUPPORTED_MODES
    for mode in [*BoxModeName, *MODES[2], *MODES[3], *classes, *(kind() for kind in classes), None]:
        given = stock.convert_box_mode(boxes, None, mode)
        assert_close(fast.convert_box_mode(boxes, dst_mode=mode), given, rtol=1e-6, atol=0)
        np.testing.assert_allclose(fast.convert_box_to_standard_mode(given, mode), boxes, atol=1e-5)


def test_a_users_own_mode():
    class Mirrored(stock.BoxMode):
        def boxes_to_corners(self, boxes):
            return boxes.flip(-1).split(1, -1)

        def corners_to_boxes(self, corners):
            return torch.cat(corners, -1).flip(-1)

    boxes = corners(2, 3)
    assert_close(fast.convert_box_mode(boxes, None, Mirrored), boxes.flip(-1))


@needs_older_clamp
@pytest.mark.parametrize("mode", ["xywh", "ccwh"])
def test_a_negative_size_is_zero(backend, mode):
    boxes = torch.tensor([[5.0, 6, -2, 3], [1, 2, 0, 4]] * 4, device=backend.device, requires_grad=True)
    results = [module.convert_box_mode(boxes, mode) for module in (fast, stock)]
    assert_close(*[(result, torch.autograd.grad(result.square().sum(), boxes)) for result in results])


@pytest.mark.parametrize("row", [0, 40])
def test_inverted_corners_warn(backend, row):
    if backend.name == "cuda":
        pytest.skip("looking would sync")
    boxes = corners(41)
    boxes[row, 3] = -1
    with pytest.warns(UserWarning, match="must be non-negative"):
        assert fast.convert_box_mode(boxes, "xyxy", "xywh")[row, 3] < 0


def test_narrow_integers_neither_overflow_nor_wrap():
    boxes = np.array([[200, 200, 250, 251]], np.uint8)
    expected = np.array([[225, 225, 50, 51]], np.uint8)
    np.testing.assert_array_equal(fast.convert_box_mode(boxes, "xyxy", "ccwh"), expected, strict=True)
    with pytest.raises(ValueError, match=r"451, which torch\.uint8 cannot hold"):
        fast.convert_box_mode(boxes, "xywh")


@pytest.mark.parametrize("remove_empty", [True, False])
@pytest.mark.parametrize("dtype", [torch.float32, torch.int32])
@pytest.mark.parametrize("size", [(70, 50), (60, 70.5, 50)])
def test_clipping(backend, remove_empty, dtype, size):
    if stock.clip_boxes_to_image(torch.tensor([[0, 0, 2.0, 2]]), (1.5, 1.5))[0].max() == 1:
        size = tuple(map(int, size))  # MONAI 1.6.0 truncates it
    boxes = corners(99, axes=len(size), dtype=dtype).to(backend.device) - 20
    assert_close(*(module.clip_boxes_to_image(boxes, size, remove_empty) for module in (fast, stock)), rtol=0, atol=0)
    assert backend.ran() == ["convert"]


def test_clipping_arrays_batches_and_nothing():
    boxes = corners(2, 9).numpy()
    kept, keep = fast.clip_boxes_to_image(boxes, np.array([50, 60]))
    expected = stock.clip_boxes_to_image(boxes.reshape(-1, 4), (50, 60))
    np.testing.assert_array_equal(kept, expected[0], strict=True)
    np.testing.assert_array_equal(keep, expected[1].reshape(2, 9), strict=True)
    assert [part.shape for part in fast.clip_boxes_to_image([], (4, 4, 4))] == [(0, 6), (0,)]
    assert fast.convert_box_mode(torch.empty(0, 6), "cccwhd").shape == (0, 6)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: fast.convert_box_mode(np.ones((2, 4)), "cxcywh"), "'cxcywh'.*xyxy, xxyy, xywh, ccwh, xyzxyz"),
        (lambda: fast.convert_box_mode(np.ones((0, 4)), None, 3), "Unsupported box mode: 3"),
        (lambda: fast.convert_box_mode(np.ones((2, 5)), "xywh"), r"\(\.\.\., 6\) in 3D; got \(2, 5\)"),
        (lambda: fast.clip_boxes_to_image(np.ones((2, 6)), (4, 4)), "spatial_size of 3 numbers"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(ValueError, match=message):
        call()
