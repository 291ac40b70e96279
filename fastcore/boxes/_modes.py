"""Box conversions and clipping with MONAI's names. As in MONAI, the result keeps the boxes' dtype, even an integer."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from fastcore._targets.monai.boxes.arrays import Array
from fastcore._targets.monai.boxes.modes import Mode, clipped, converted


def convert_box_mode(boxes: Array, src_mode: Mode = None, dst_mode: Mode = None) -> Any:
    """Convert boxes from one of MONAI's box modes to another.

    As in MONAI, the number of columns decides between 2D and 3D, so ``"xywh"`` with six columns means ``"xyzwhd"``.

    Args:
        boxes: shape (..., 4) in 2D or (..., 6) in 3D.
        src_mode: a name such as ``"xywh"``, a ``BoxModeName``, or a ``BoxMode`` class or instance. The default is
            corners: ``"xyxy"`` or ``"xyzxyz"``.
        dst_mode: the mode of the result, given in the same way.

    Returns:
        New boxes with the shape, dtype and container type of ``boxes``.

    Example:
        >>> from fastcore.boxes import convert_box_mode
        >>> convert_box_mode([[1, 1, 1, 4, 4, 4]], dst_mode="xyzwhd").tolist()
        [[1, 1, 1, 3, 3, 3]]
    """
    return converted(boxes, src_mode, dst_mode)


def convert_box_to_standard_mode(boxes: Array, mode: Mode = None) -> Any:
    """Convert boxes to MONAI's standard mode, corners: ``"xyxy"`` or ``"xyzxyz"``.

    Args:
        boxes: shape (..., 4) in 2D or (..., 6) in 3D.
        mode: the boxes' mode: a name such as ``"xywh"``, a ``BoxModeName``, or a ``BoxMode`` class or instance.

    Returns:
        New boxes with the shape, dtype and container type of ``boxes``.
    """
    return convert_box_mode(boxes, mode)


def clip_boxes_to_image(boxes: Array, spatial_size: Sequence[float] | Array, remove_empty: bool = True) -> Any:
    """Clamp boxes to an image, as MONAI does.

    Args:
        boxes: corners, of shape (..., 4) in 2D or (..., 6) in 3D.
        spatial_size: the image's size, as 2 or 3 numbers.
        remove_empty: whether to drop each box that then has a side shorter than 1.

    Returns:
        The clamped boxes, and a bool mask of shape (...) that is true for those kept. With ``remove_empty`` the boxes
        have shape (kept, 4 or 6), whatever their leading axes were.
    """
    return clipped(boxes, spatial_size, remove_empty)
