"""Box conversions with YOLO's and torchvision's names. Integer boxes give float results."""

from __future__ import annotations

import math
from typing import Any

from numpy import ndarray
from torch import equal
from torch.compiler import is_dynamo_compiling

from fastcore._compat.tracing import is_plain_eager
from fastcore._ops.box_convert import convert
from fastcore._ops.box_convert.spec import Plan
from fastcore._ops.select import cpu_implementation, threads
from fastcore._targets.monai.boxes import arrays
from fastcore._targets.monai.boxes.arrays import Array
from fastcore._targets.monai.boxes.formats import PLANS

_TO_CENTRE, _TO_CORNERS = PLANS["xyxy", "ccwh"], PLANS["ccwh", "xyxy"]
_NAMES = {"xyxy": "xyxy", "xywh": "xywh", "cxcywh": "ccwh"}
_TORCHVISION = {(a, b): PLANS[_NAMES[a], _NAMES[b]] for a in _NAMES for b in _NAMES}


def xyxy2xywh(x: Array) -> Any:
    """Convert corners to centre and size, as YOLO does.

    Args:
        x: boxes (x1, y1, x2, y2), of shape (..., 4). Further columns, such as scores, are copied.

    Returns:
        Boxes (centre x, centre y, width, height), with the shape and container type of ``x``. Integer boxes give
        floats.

    Example:
        >>> from fastcore.boxes import xyxy2xywh
        >>> xyxy2xywh([[0, 0, 4, 2]]).tolist()
        [[2.0, 1.0, 4.0, 2.0]]
    """
    return _apply_plan(x, _TO_CENTRE)


def xywh2xyxy(x: Array) -> Any:
    """Convert centre and size to corners, as YOLO does.

    Args:
        x: boxes (centre x, centre y, width, height), of shape (..., 4). Further columns, such as scores, are copied.

    Returns:
        Boxes (x1, y1, x2, y2), with the shape and container type of ``x``. Integer boxes give floats.
    """
    return _apply_plan(x, _TO_CORNERS)


def xyxy2xywhn(x: Array, w: float = 640, h: float = 640, clip: bool = False, eps: float = 0.0) -> Any:
    """Convert corners in pixels to centre and size as fractions of the image, as YOLO does.

    Args:
        x: boxes (x1, y1, x2, y2), of shape (..., 4). Further columns, such as scores, are copied.
        w: the image's width in pixels.
        h: the image's height in pixels.
        clip: whether to first clamp the corners between 0 and the image's size minus ``eps``.
        eps: the margin for ``clip``, in pixels.

    Returns:
        Float boxes (centre x, centre y, width, height), with the shape and container type of ``x``.
    """
    w, h = _checked_size(w, h)
    low, high = ((0.0,) * 4, (w - float(eps), h - float(eps)) * 2) if clip else (None, None)
    return _apply_plan(x, Plan(*_TO_CENTRE[:5], low, high, divisor=(w, h, w, h)))


def xywhn2xyxy(x: Array, w: float = 640, h: float = 640, padw: float = 0, padh: float = 0) -> Any:
    """Convert centre and size as fractions of the image to corners in pixels, as YOLO does.

    Args:
        x: boxes (centre x, centre y, width, height), of shape (..., 4). Further columns, such as scores, are copied.
        w: the image's width in pixels.
        h: the image's height in pixels.
        padw: pixels to add to each x coordinate.
        padh: pixels to add to each y coordinate.

    Returns:
        Float boxes (x1, y1, x2, y2), with the shape and container type of ``x``.
    """
    return _apply_plan(x, Plan(*_TO_CORNERS[:5], factor=_checked_size(w, h) * 2, offset=(float(padw), float(padh)) * 2))


def box_convert(boxes: Array, in_fmt: str, out_fmt: str) -> Any:
    """Convert between torchvision's three formats of upright 2D boxes.

    Args:
        boxes: shape (..., 4).
        in_fmt: ``"xyxy"`` (corners), ``"xywh"`` (top-left corner and size) or ``"cxcywh"`` (centre and size).
        out_fmt: one of the same three.

    Returns:
        Boxes with the shape and container type of ``boxes``. Integer boxes give floats.
    """
    try:
        plan = _TORCHVISION[in_fmt, out_fmt]
    except (KeyError, TypeError):
        raise ValueError(f"in_fmt and out_fmt must be among {', '.join(_NAMES)}; got {in_fmt!r}, {out_fmt!r}") from None
    result = _apply_plan(boxes, plan)
    if result.shape[-1] != 4:  # six columns may be 3D boxes, which would come out as nonsense
        raise ValueError(f"boxes must have shape (..., 4); got {tuple(result.shape)}. For 3D, use convert_box_mode")
    return result


def _checked_size(w: float, h: float) -> tuple[float, float]:
    w, h = float(w), float(h)
    if not (0 < w < math.inf and 0 < h < math.inf):
        raise ValueError(f"the image's width and height must be positive and finite; got w={w}, h={h}")
    return w, h


def _fits_fast_path(boxes: Any) -> bool:
    return arrays.is_plain_float(boxes) and boxes.dim() > 0 and boxes.size(-1) >= 4


def _apply_plan(given: Array, plan: Plan) -> Any:
    if type(given) is ndarray:
        backend = not is_dynamo_compiling() and cpu_implementation("box_convert")
        if backend and (result := backend.convert_array(given, plan, threads)) is not None:
            return result
    elif _fits_fast_path(given) and (backend := cpu_implementation("box_convert")):
        return backend.convert(given, plan)[0]  # the general path takes a third longer on 100 boxes
    boxes = arrays.to_tensor(given, "boxes")
    shape, dtype = boxes.shape, boxes.dtype
    if not shape or shape[-1] < 4:
        if shape != (0,):
            raise ValueError(f"boxes must have shape (..., 4), or more columns to pass through; got {tuple(shape)}")
        boxes = boxes.reshape(0, 4)
    result = arrays.cast(convert(arrays.to_exact_float(boxes), plan)[0], arrays.float_dtype(boxes, given))
    checkable = not dtype.is_floating_point and boxes.shape[-1] > 4 and boxes.is_cpu and is_plain_eager(boxes)
    if checkable and not equal(result[..., 4:].to(dtype), boxes[..., 4:]):
        raise ValueError(
            f"a column past the fourth holds an integer that {result.dtype} would round; convert only boxes[..., :4]"
        )
    return arrays.wrap_like(result, given)
