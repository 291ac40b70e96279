"""Converts boxes between MONAI's modes, and clips them. With `as_monai`, each rounds where MONAI does."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from enum import Enum
from typing import Any

import torch

from fastcore._ops.box_convert import convert
from fastcore._ops.box_overlap.spec import INVERTED
from fastcore._targets.monai.boxes import arrays
from fastcore._targets.monai.boxes.arrays import Array
from fastcore._targets.monai.boxes.formats import CENTRE_SIZE, ENDS, FORMATS, MONAI_PLANS, PLANS

Mode = Any  # a name, a BoxModeName, a BoxMode or its class, or None. Naming those would import MONAI

_STANDARD = {4: "xyxy", 6: "xyzxyz"}
_BY_CLASS = {(f.monai_class, 2 * len(f.columns)): name for name, f in FORMATS.items()}
_BY_CLASS["CornerCornerModeTypeC", 4] = "xyxy"


def converted(boxes: Array, src_mode: Mode = None, dst_mode: Mode = None, as_monai: bool = False) -> Any:
    given = arrays.to_tensor(boxes, "boxes")
    empty = given.dim() > 0 and given.shape[0] == 0
    width = 4 if empty else arrays.to_boxes(given, "boxes").shape[-1]
    source, target = _format_name(src_mode, width), _format_name(dst_mode, width)
    if empty or (source and source == target):
        return arrays.wrap_like(given.clone(), boxes)
    if not (source and target):
        rows = _convert_custom_mode(given.reshape(-1, width), src_mode, dst_mode)
        return arrays.wrap_like(rows.reshape(given.shape), boxes)
    values = arrays.to_exact_float(given)
    if not given.is_floating_point() and FORMATS[source].encoding is CENTRE_SIZE:  # MONAI rounds each half size down
        centres, sizes = values.chunk(2, -1)
        values = torch.cat([centres, sizes - sizes % 2], -1)
    if as_monai and FORMATS[source].encoding is not ENDS:  # MONAI reads sizes in float32, and goes through corners
        if values.dtype is torch.float64:
            places, sizes = values.chunk(2, -1)
            values = torch.cat([places, sizes.float().double()], -1)
        if FORMATS[target].encoding is not ENDS:
            values, source = convert(values, MONAI_PLANS[source, _STANDARD[width]])[0], _STANDARD[width]
    result, inverted = convert(values, MONAI_PLANS[source, target])
    if inverted:
        warnings.warn(INVERTED, stacklevel=3)
    return arrays.wrap_like(arrays.checked_cast(result, given.dtype), boxes)


def clipped(
    boxes: Array, spatial_size: Sequence[float] | Array, remove_empty: bool = True, as_monai: bool = False
) -> Any:
    size = [float(side) for side in spatial_size]
    given = arrays.to_boxes(boxes, "boxes", 2 * len(size))
    width = given.shape[-1]
    if width != 2 * len(size):
        raise ValueError(f"boxes with {width} columns need a spatial_size of {width // 2} numbers; got {size}")
    plan = PLANS[_STANDARD[width], _STANDARD[width]]
    plan = plan._replace(low=(0.0,) * width, high=tuple(max(side, 0.0) for side in size) * 2)
    result = convert(given.float() if as_monai else arrays.to_exact_float(given), plan)[0]
    if remove_empty:
        low, high = result.chunk(2, -1)
        keep = (high >= low + 1).all(-1)
        result = result[keep]
    else:
        keep = result.new_ones(result.shape[:-1], dtype=torch.bool)
    return arrays.wrap_like(arrays.cast(result, given.dtype), boxes), arrays.wrap_like(keep, boxes)


def _convert_custom_mode(boxes: torch.Tensor, src_mode: Mode, dst_mode: Mode) -> torch.Tensor:
    """Convert (N, 4 or 6) boxes through the methods of a user's own BoxMode.

    It does not call MONAI's `convert_box_mode`, since a program may have rebound that name to fastcore's.
    """
    from monai.data.box_utils import get_boxmode  # MONAI takes seconds to import, and only this path needs it

    source, target = get_boxmode(src_mode), get_boxmode(dst_mode)
    if isinstance(source, type(target)):
        return boxes.clone()
    corners, axes = source.boxes_to_corners(boxes), boxes.shape[1] // 2
    if any((corners[axes + axis] < corners[axis]).any() for axis in range(axes)):
        warnings.warn(INVERTED, stacklevel=4)
    return torch.as_tensor(target.corners_to_boxes(corners), dtype=boxes.dtype, device=boxes.device)


def _format_name(mode: Mode, width: int) -> str | None:
    """The format's name, or None for a BoxMode that is not MONAI's own."""
    if mode is None:
        return _STANDARD[width]
    if isinstance(mode, str):
        name = mode.value if isinstance(mode, Enum) else mode
        if name in FORMATS:
            return _BY_CLASS[FORMATS[name].monai_class, width]
    elif hasattr(mode, "boxes_to_corners"):
        kind = mode if isinstance(mode, type) else type(mode)
        return _BY_CLASS.get((kind.__name__, width)) if kind.__module__ == "monai.data.box_utils" else None
    raise ValueError(f"Unsupported box mode: {mode!r}. Expected a MONAI BoxMode or one of {', '.join(FORMATS)}")
