"""Areas and overlaps of boxes that are given by their corners, with MONAI's names."""

from __future__ import annotations

from typing import Any

from fastcore._ops.box_overlap.spec import GIOU, IOU
from fastcore._targets.monai.boxes import overlap
from fastcore._targets.monai.boxes.arrays import Array


def box_area(boxes: Array) -> Any:
    """Compute each box's area, or its volume in 3D.

    Args:
        boxes: corners, of shape (..., 4) in 2D or (..., 6) in 3D.

    Returns:
        Floats of shape (...), in the container type of ``boxes``.
    """
    return overlap.area(boxes)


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
    return overlap.measured(boxes1, boxes2, IOU, False)


def box_giou(boxes1: Array, boxes2: Array) -> Any:
    """Compute the generalised IoU of every box in one set with every box in another.

    Args:
        boxes1: corners, of shape (..., N, 4) in 2D or (..., N, 6) in 3D.
        boxes2: corners, of shape (..., M, 4) or (..., M, 6). The leading axes broadcast with those of ``boxes1``.

    Returns:
        Values from -1 to 1, of shape (..., N, M), in the container type of ``boxes1``.
    """
    return overlap.measured(boxes1, boxes2, GIOU, False)


def box_pair_giou(boxes1: Array, boxes2: Array) -> Any:
    """Compute the generalised IoU of each box with the one at the same index in another set.

    Args:
        boxes1: corners, of shape (..., 4) in 2D or (..., 6) in 3D.
        boxes2: corners, of the same shape.

    Returns:
        Values from -1 to 1, of shape (...), in the container type of ``boxes1``.
    """
    return overlap.measured(boxes1, boxes2, GIOU, True)
