"""Conversions and clipping under MONAI's names. As there, the result has the boxes' dtype, integers too."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from enum import Enum
from typing import Any

import torch

from fastcore._ops.box_convert import convert
from fastcore._ops.box_overlap.spec import INVERTED
from fastcore.boxes import _arrays as arrays
from fastcore.boxes._arrays import Array
from fastcore.boxes._formats import CENTRE_SIZE, FORMATS, MONAI_PLANS, PLANS

Mode = Any  # a name, a BoxModeName, a BoxMode or its class, or None. MONAI is not imported for these

_STANDARD = {4: "xyxy", 6: "xyzxyz"}
_BY_CLASS = {(f.monai_class, 2 * len(f.columns)): name for name, f in FORMATS.items()}
_BY_CLASS["CornerCornerModeTypeC", 4] = "xyxy"


def convert_box_mode(boxes: Array, src_mode: Mode = None, dst_mode: Mode = None) -> Any:
    """From one of MONAI's box modes to another. The default for both is corners: ``"xyxy"`` or ``"xyzxyz"``.

    As in MONAI, the boxes decide between 2D and 3D, so ``"xywh"`` with six columns means ``"xyzwhd"``.
    """
    given = arrays.tensor(boxes, "boxes")
    empty = given.dim() > 0 and given.shape[0] == 0
    width = 4 if empty else arrays.boxes(given, "boxes").shape[-1]
    source, target = _name(src_mode, width), _name(dst_mode, width)
    if empty or (source and source == target):
        return arrays.like(given.clone(), boxes)
    if not (source and target):  # a user's own BoxMode, which only MONAI can run
        from monai.data import box_utils

        rows = box_utils.convert_box_mode(given.reshape(-1, width), src_mode, dst_mode)
        return arrays.like(torch.as_tensor(rows).reshape(given.shape), boxes)
    values = arrays.exact(given)
    if not given.is_floating_point() and FORMATS[source].kind is CENTRE_SIZE:  # MONAI rounds each half size down
        centres, sizes = values.chunk(2, -1)
        values = torch.cat([centres, sizes - sizes % 2], -1)
    result, inverted = convert(values, MONAI_PLANS[source, target])
    if inverted:
        warnings.warn(INVERTED, stacklevel=2)
    return arrays.like(arrays.narrowed(result, given.dtype), boxes)


def convert_box_to_standard_mode(boxes: Array, mode: Mode = None) -> Any:
    """From ``mode`` to corners: ``"xyxy"`` or ``"xyzxyz"``."""
    return convert_box_mode(boxes, mode)


def clip_boxes_to_image(boxes: Array, spatial_size: Sequence[float] | Array, remove_empty: bool = True) -> Any:
    """The corners held inside the image, and a mask of the boxes that were kept.

    ``remove_empty`` drops each box with a side under 1, and leaves a flat list whatever the leading axes were.
    """
    size = [float(side) for side in spatial_size]
    given = arrays.boxes(boxes, "boxes", 2 * len(size))
    width = given.shape[-1]
    if width != 2 * len(size):
        raise ValueError(f"boxes with {width} columns need a spatial_size of {width // 2} numbers; got {size}")
    plan = PLANS[_STANDARD[width], _STANDARD[width]]
    plan = plan._replace(low=(0.0,) * width, high=tuple(max(side, 0.0) for side in size) * 2)
    result = convert(arrays.exact(given), plan)[0]
    if remove_empty:
        low, high = result.chunk(2, -1)
        keep = (high >= low + 1).all(-1)
        result = result[keep]
    else:
        keep = result.new_ones(result.shape[:-1], dtype=torch.bool)
    return arrays.like(arrays.cast(result, given.dtype), boxes), arrays.like(keep, boxes)


def _name(mode: Mode, width: int) -> str | None:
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
