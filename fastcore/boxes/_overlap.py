"""Areas and overlaps of boxes that are given by their corners, with MONAI's names."""

from __future__ import annotations

import math
import warnings
from typing import Any

import torch
from torch import Tensor

from fastcore._ops.box_overlap import overlap
from fastcore._ops.box_overlap.spec import AREA, GIOU, IOU
from fastcore._ops.select import cpu_implementation
from fastcore.boxes import _arrays as arrays
from fastcore.boxes._arrays import Array


def box_area(boxes: Array) -> Any:
    """Compute each box's area, or its volume in 3D.

    Args:
        boxes: corners, of shape (..., 4) in 2D or (..., 6) in 3D.

    Returns:
        Floats of shape (...), in the container type of ``boxes``.
    """
    if (area := _measure_directly(boxes, boxes, AREA, True)) is not None:
        return area
    given = arrays.to_boxes(boxes, "boxes")
    rows = arrays.to_exact_float(given).reshape(1, -1, given.shape[-1])
    area = overlap(rows, rows, AREA, True).view(given.shape[:-1])
    return arrays.wrap_like(arrays.checked_cast(area, arrays.float_dtype(given, boxes)), boxes)


def box_iou(boxes1: Array, boxes2: Array) -> Any:
    """Compute the intersection over union of every box in one set with every box in another.

    Args:
        boxes1: corners, of shape (..., N, 4) in 2D or (..., N, 6) in 3D.
        boxes2: corners, of shape (..., M, 4) or (..., M, 6). The leading axes broadcast with those of ``boxes1``.

    Returns:
        Values from 0 to 1, of shape (..., N, M), in the container type of ``boxes1``.

    Example:
        >>> from fastcore.boxes import box_iou
        >>> box_iou([[0, 0, 2, 2]], [[0, 0, 2, 4], [5, 5, 6, 6]]).tolist()
        [[0.5, 0.0]]
    """
    return _measure(boxes1, boxes2, IOU, False)


def box_giou(boxes1: Array, boxes2: Array) -> Any:
    """Compute the generalised IoU of every box in one set with every box in another.

    Args:
        boxes1: corners, of shape (..., N, 4) in 2D or (..., N, 6) in 3D.
        boxes2: corners, of shape (..., M, 4) or (..., M, 6). The leading axes broadcast with those of ``boxes1``.

    Returns:
        Values from -1 to 1, of shape (..., N, M), in the container type of ``boxes1``.
    """
    return _measure(boxes1, boxes2, GIOU, False)


def box_pair_giou(boxes1: Array, boxes2: Array) -> Any:
    """Compute the generalised IoU of each box with the one at the same index in another set.

    Args:
        boxes1: corners, of shape (..., 4) in 2D or (..., 6) in 3D.
        boxes2: corners, of the same shape.

    Returns:
        Values from -1 to 1, of shape (...), in the container type of ``boxes1``.
    """
    return _measure(boxes1, boxes2, GIOU, True)


def _measure_directly(first: Any, second: Any, measure: int, paired: bool) -> Tensor | None:
    """The result for two (N, 4 or 6) float CPU tensors, else None. On a few boxes the general path takes far longer."""
    if not (arrays.is_plain_float(first) and (second is first or arrays.is_plain_float(second))):
        return None
    a, b = first.shape, second.shape
    fits = len(a) == len(b) == 2 and a[1] == b[1] and a[1] in (4, 6) and (a[0] == b[0] or not paired)
    backend = fits and first.dtype is second.dtype and cpu_implementation("box_overlap")
    return backend.overlap(first, second, measure, paired) if backend else None


def _measure(boxes1: Array, boxes2: Array, measure: int, paired: bool) -> Any:
    if (values := _measure_directly(boxes1, boxes2, measure, paired)) is not None:
        return values
    first, second = arrays.to_tensor(boxes1, "boxes1"), arrays.to_tensor(boxes2, "boxes2")
    if isinstance(boxes1, Tensor) != isinstance(boxes2, Tensor):
        kinds = type(boxes1), type(boxes2)
        warnings.warn(f"boxes1 is {kinds[0]}, while boxes2 is {kinds[1]}. The result follows boxes1.", stacklevel=3)
        second = second.to(first.device)
    first = arrays.to_boxes(first, "boxes1", 6 if second.shape[-1:] == (6,) else 4)
    second = arrays.to_boxes(second, "boxes2", first.shape[-1])
    if first.device != second.device:
        raise ValueError(f"boxes1 is on {first.device} but boxes2 is on {second.device}; move them to one device")
    if first.shape != second.shape if paired else first.shape[-1] != second.shape[-1]:
        need = "should be paired and have same shape" if paired else "must both be 2D or both be 3D"
        raise ValueError(f"boxes1 and boxes2 {need}; got shapes {tuple(first.shape)} and {tuple(second.shape)}")
    dtype = first.dtype if first.is_floating_point() else torch.float32
    working = torch.float64 if dtype is torch.float64 else torch.float32
    first, second = arrays.cast(first, working), arrays.cast(second, working)
    if (values := _measure_directly(first, second, measure, paired)) is None:
        first, second, shape = _as_batches(first, second, paired)
        values = overlap(first, second, measure, paired).view(shape)
    return arrays.wrap_like(arrays.cast(values, dtype), boxes1)


def _as_batches(first: Tensor, second: Tensor, paired: bool) -> tuple[Tensor, Tensor, tuple[int, ...]]:
    """Reshape both to (batch, count, columns), and give the result's shape, in which a 1-D box has no axis."""
    a, b = first.shape, second.shape
    if paired:
        return first.reshape(1, -1, a[-1]), second.reshape(1, -1, a[-1]), a[:-1]
    if len(a) == len(b) == 2:
        return first[None], second[None], (a[0], b[0])
    try:
        leading = torch.broadcast_shapes(a[:-2], b[:-2])
    except RuntimeError:
        raise ValueError(f"the leading axes of boxes1 {tuple(a)} and boxes2 {tuple(b)} do not broadcast") from None
    first, second = (
        t.expand(*leading, *t.shape[-2:]).reshape(math.prod(leading), *t.shape[-2:])
        for t in (torch.atleast_2d(first), torch.atleast_2d(second))
    )
    return first, second, (*leading, *a[-2:-1], *b[-2:-1])
