"""Areas and overlaps of boxes that are given by their corners."""

from __future__ import annotations

import math
import warnings
from typing import Any

import torch
from torch import Tensor

from fastcore._ops.box_overlap import overlap
from fastcore._ops.box_overlap.spec import AREA
from fastcore._ops.select import cpu_implementation
from fastcore._targets.monai.boxes import arrays
from fastcore._targets.monai.boxes.arrays import Array


def area(boxes: Array) -> Any:
    if (areas := _measure_directly(boxes, boxes, AREA, True)) is not None:
        return areas
    given = arrays.to_boxes(boxes, "boxes")
    rows = arrays.to_exact_float(given).reshape(1, -1, given.shape[-1])
    areas = overlap(rows, rows, AREA, True).view(given.shape[:-1])
    return arrays.wrap_like(arrays.checked_cast(areas, arrays.float_dtype(given, boxes)), boxes)


def _measure_directly(first: Any, second: Any, measure: int, paired: bool) -> Tensor | None:
    """The result for two (N, 4 or 6) float CPU tensors, else None. On a few boxes the general path takes far longer."""
    if not (arrays.is_plain_float(first) and (second is first or arrays.is_plain_float(second))):
        return None
    a, b = first.shape, second.shape
    fits = len(a) == len(b) == 2 and a[1] == b[1] and a[1] in (4, 6) and (a[0] == b[0] or not paired)
    backend = fits and first.dtype is second.dtype and cpu_implementation("box_overlap")
    return backend.overlap(first, second, measure, paired) if backend else None


def measured(boxes1: Any, boxes2: Any, measure: int, paired: bool, as_monai: bool = False) -> Any:
    """The IoU or GIoU. With `as_monai`, even float64 boxes are measured in float32."""
    keeps_dtype = not as_monai or boxes1.dtype is torch.float32
    if keeps_dtype and (values := _measure_directly(boxes1, boxes2, measure, paired)) is not None:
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
    working = torch.float64 if dtype is torch.float64 and not as_monai else torch.float32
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
