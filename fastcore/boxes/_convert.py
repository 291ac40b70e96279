"""Conversions under YOLO's and torchvision's names. Integers give floats."""

from __future__ import annotations

import math
from typing import Any

from numpy import ndarray
from torch import Tensor, equal, float32, float64, strided
from torch.compiler import is_dynamo_compiling

from fastcore._compat.tracing import is_plain_eager
from fastcore._ops.box_convert import convert
from fastcore._ops.box_convert.spec import Plan
from fastcore._ops.select import cpu_implementation, threads
from fastcore.boxes import _arrays as arrays
from fastcore.boxes._arrays import Array
from fastcore.boxes._formats import PLANS

_TO_CENTRE, _TO_CORNERS = PLANS["xyxy", "ccwh"], PLANS["ccwh", "xyxy"]
_NAMES = {"xyxy": "xyxy", "xywh": "xywh", "cxcywh": "ccwh"}
_TORCHVISION = {(a, b): PLANS[_NAMES[a], _NAMES[b]] for a in _NAMES for b in _NAMES}


def xyxy2xywh(x: Array) -> Any:
    """From corners to centre and size. Columns past the fourth pass through."""
    return _run(x, _TO_CENTRE)


def xywh2xyxy(x: Array) -> Any:
    """From centre and size to corners. Columns past the fourth pass through."""
    return _run(x, _TO_CORNERS)


def xyxy2xywhn(x: Array, w: float = 640, h: float = 640, clip: bool = False, eps: float = 0.0) -> Any:
    """From corners in pixels to centre and size as fractions of a ``w`` by ``h`` image.

    With ``clip``, the corners are first held between 0 and the image's size less ``eps``.
    """
    w, h = _size(w, h)
    low, high = ((0.0,) * 4, (w - float(eps), h - float(eps)) * 2) if clip else (None, None)
    return _run(x, Plan(*_TO_CENTRE[:5], low, high, divisor=(w, h, w, h)))


def xywhn2xyxy(x: Array, w: float = 640, h: float = 640, padw: float = 0, padh: float = 0) -> Any:
    """From centre and size as fractions of a ``w`` by ``h`` image to corners in pixels, moved by the padding."""
    return _run(x, Plan(*_TO_CORNERS[:5], factor=_size(w, h) * 2, offset=(float(padw), float(padh)) * 2))


def box_convert(boxes: Array, in_fmt: str, out_fmt: str) -> Any:
    """Between ``"xyxy"`` (corners), ``"xywh"`` (top-left corner and size) and ``"cxcywh"`` (centre and size)."""
    try:
        plan = _TORCHVISION[in_fmt, out_fmt]
    except (KeyError, TypeError):
        raise ValueError(f"in_fmt and out_fmt must be among {', '.join(_NAMES)}; got {in_fmt!r}, {out_fmt!r}") from None
    result = _run(boxes, plan)
    if result.shape[-1] != 4:  # six columns may be 3D boxes, which would come out as nonsense
        raise ValueError(f"boxes must have shape (..., 4); got {tuple(result.shape)}. For 3D, use convert_box_mode")
    return result


def _size(w: float, h: float) -> tuple[float, float]:
    w, h = float(w), float(h)
    if not (0 < w < math.inf and 0 < h < math.inf):
        raise ValueError(f"the image's width and height must be positive and finite; got w={w}, h={h}")
    return w, h


def _usual(boxes: Tensor) -> bool:
    plain = boxes.is_cpu and not boxes.requires_grad and is_plain_eager(boxes) and boxes.layout is strided
    return plain and boxes.dtype in (float32, float64) and boxes.dim() > 0 and boxes.size(-1) >= 4


def _run(given: Array, plan: Plan) -> Any:
    if type(given) is ndarray:
        backend = not is_dynamo_compiling() and cpu_implementation("box_convert")
        if backend and (result := backend.convert_array(given, plan, threads)) is not None:
            return result
    elif type(given) is Tensor and _usual(given) and (backend := cpu_implementation("box_convert")):
        return backend.convert(given, plan)[0]  # the general way down costs a third more on 100 boxes
    boxes = arrays.tensor(given, "boxes")
    shape, dtype = boxes.shape, boxes.dtype
    if not shape or shape[-1] < 4:
        if shape != (0,):
            raise ValueError(f"boxes must have shape (..., 4), or more columns to pass through; got {tuple(shape)}")
        boxes = boxes.reshape(0, 4)
    result = arrays.cast(convert(arrays.exact(boxes), plan)[0], arrays.fractional(boxes, given))
    checkable = not dtype.is_floating_point and boxes.shape[-1] > 4 and boxes.is_cpu and is_plain_eager(boxes)
    if checkable and not equal(result[..., 4:].to(dtype), boxes[..., 4:]):
        raise ValueError(
            f"a column past the fourth holds an integer that {result.dtype} would round; convert only boxes[..., :4]"
        )
    return arrays.like(result, given)
