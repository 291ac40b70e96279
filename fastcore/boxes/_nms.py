"""Non-maximum suppression with MONAI's names."""

from __future__ import annotations

from typing import Any

from fastcore._targets.monai.boxes.arrays import Array
from fastcore._targets.monai.boxes.nms import Metric, suppress
from fastcore.boxes._overlap import box_iou


def non_max_suppression(
    boxes: Array, scores: Array, nms_thresh: float, max_proposals: int = -1, box_overlap_metric: Metric = box_iou
) -> Any:
    """Keep the best-scoring boxes, and drop those that overlap a kept one too much.

    Args:
        boxes: corners, of shape (N, 4) in 2D or (N, 6) in 3D. A box with a NaN or infinite coordinate overlaps nothing.
        scores: shape (N,).
        nms_thresh: a box is dropped if its overlap with a kept box is above this.
        max_proposals: if positive, the most boxes to keep.
        box_overlap_metric: a function like ``box_iou``. Any but ``box_iou`` runs at about MONAI's speed.

    Returns:
        The int64 indices of the kept boxes, of shape (kept,), in the container type of ``boxes``. The highest score
        comes first, and the earlier box at a tie.

    Example:
        >>> from fastcore.boxes import non_max_suppression
        >>> boxes = [[0, 0, 10, 10], [1, 0, 11, 10], [20, 20, 30, 30]]
        >>> non_max_suppression(boxes, [0.8, 0.9, 0.7], nms_thresh=0.5).tolist()
        [1, 2]
    """
    return suppress(boxes, scores, None, nms_thresh, max_proposals, box_overlap_metric)


def batched_nms(
    boxes: Array,
    scores: Array,
    labels: Array,
    nms_thresh: float,
    max_proposals: int = -1,
    box_overlap_metric: Metric = box_iou,
) -> Any:
    """Like :func:`non_max_suppression`, but only boxes with the same label suppress each other.

    Args:
        boxes: corners, of shape (N, 4) in 2D or (N, 6) in 3D. A box with a NaN or infinite coordinate overlaps nothing.
        scores: shape (N,).
        labels: each box's class or image, of shape (N,).
        nms_thresh: a box is dropped if its overlap with a kept box is above this.
        max_proposals: if positive, the most boxes to keep.
        box_overlap_metric: a function like ``box_iou``. Any but ``box_iou`` runs at about MONAI's speed.

    Returns:
        The int64 indices of the kept boxes, of shape (kept,), in the container type of ``boxes``. The highest score
        comes first, and the earlier box at a tie.
    """
    return suppress(boxes, scores, labels, nms_thresh, max_proposals, box_overlap_metric)
