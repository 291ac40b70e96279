"""Non-maximum suppression with MONAI's names."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fastcore._compat.tracing import is_transforming
from fastcore._ops.select import implementation, select
from fastcore.boxes import _arrays as arrays
from fastcore.boxes._arrays import Array
from fastcore.boxes._overlap import box_iou

Metric = Callable[..., Any]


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
    return _suppress(boxes, scores, None, nms_thresh, max_proposals, box_overlap_metric)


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
    return _suppress(boxes, scores, labels, nms_thresh, max_proposals, box_overlap_metric)


def _suppress(
    boxes: Array, scores: Array, labels: Array | None, iou_threshold: float, max_keep: int, metric: Metric
) -> Any:
    # The result's length depends on the data, so this cannot be compiled. Using `disable` as a decorator would make
    # importing this module import Triton.
    if torch.compiler.is_compiling():
        return torch.compiler.disable(_suppress)(boxes, scores, labels, iou_threshold, max_keep, metric)
    given = _detached(arrays.to_boxes(boxes, "boxes"))
    if given.dim() > 2:
        raise ValueError(
            f"boxes must have shape (N, 4) or (N, 6); got {tuple(given.shape)}. "
            "For several images, flatten them and give batched_nms each box's image as its label"
        )
    rows, iou_threshold = given if given.dim() == 2 else given[None], float(iou_threshold)
    count = rows.shape[0]
    if math.isnan(iou_threshold):
        raise ValueError("nms_thresh must be a number; got NaN")
    score_values = _one_per_box(scores, "scores", rows, torch.float64)
    label_values = None if labels is None else _one_per_box(labels, "labels", rows, torch.int64)
    max_keep = min(math.ceil(max_keep), count) if 1 <= max_keep < math.inf else count
    if not count:
        kept = rows.new_empty(0, dtype=torch.int64)
    elif _is_iou(metric):
        suppress = implementation("nms", select("nms", rows.device)).suppress
        iou_threshold = _float32_threshold(iou_threshold, rows.dtype if labels is None else torch.float32)
        kept = suppress(arrays.cast(rows, torch.float32), score_values, label_values, iou_threshold, max_keep)
    else:
        kept = implementation("nms", "reference").suppress_with_metric(
            metric, rows, score_values, label_values, iou_threshold, max_keep
        )
    return arrays.wrap_like(kept, boxes)


def _one_per_box(given: Array, name: str, boxes: Tensor, dtype: torch.dtype) -> Tensor:
    values = _detached(arrays.to_tensor(given, name))
    if values.numel() != boxes.shape[0] or values.squeeze().dim() > 1:
        raise ValueError(
            f"boxes and {name} should have same length; got shapes {tuple(boxes.shape)} and {tuple(values.shape)}"
        )
    wide = torch.float32 if dtype is torch.float64 and boxes.is_mps else dtype  # which has no float64
    values = values.to(boxes.device, wide)
    return values if values.dim() == 1 else values.reshape(-1)


def _detached(values: Tensor) -> Tensor:
    return values.detach() if values.requires_grad or is_transforming() else values


def _is_iou(metric: Metric) -> bool:
    origin = getattr(metric, "__module__", None), getattr(metric, "__qualname__", None)
    return metric is box_iou or origin == ("monai.data.box_utils", "box_iou")


@functools.lru_cache(maxsize=64)
def _float32_threshold(iou_threshold: float, dtype: torch.dtype) -> float:
    """The float32 threshold that gives MONAI's verdicts.

    MONAI computes the IoU in float32. For float64 boxes without labels it compares that with the unrounded threshold,
    which is the same as rounding the threshold down.
    """
    iou_threshold = min(max(iou_threshold, -2.0), 2.0)
    rounded = np.float32(iou_threshold)
    return float(
        np.nextafter(rounded, np.float32(-3)) if dtype is torch.float64 and float(rounded) > iou_threshold else rounded
    )
