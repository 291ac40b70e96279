"""Non-maximum suppression under MONAI's names."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fastcore._ops.select import implementation, select
from fastcore.boxes import _arrays as arrays
from fastcore.boxes._arrays import Array
from fastcore.boxes._overlap import box_iou

Metric = Callable[..., Any]


def non_max_suppression(
    boxes: Array, scores: Array, nms_thresh: float, max_proposals: int = -1, box_overlap_metric: Metric = box_iou
) -> Any:
    """The indices of the boxes to keep, best score first, and by position at a tie.

    A box is dropped if it overlaps a kept one by more than ``nms_thresh``. A positive ``max_proposals`` limits the
    count. A box with a NaN or infinite coordinate overlaps nothing.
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
    """Like :func:`non_max_suppression`, but only boxes with the same label suppress each other."""
    return _suppress(boxes, scores, labels, nms_thresh, max_proposals, box_overlap_metric)


def _suppress(boxes: Array, scores: Array, labels: Array | None, limit: float, most: int, metric: Metric) -> Any:
    if torch.compiler.is_compiling():  # the result's length depends on the data. The decorator would load Triton
        return torch.compiler.disable(_suppress)(boxes, scores, labels, limit, most, metric)
    given = arrays.boxes(boxes, "boxes").detach()
    if given.dim() > 2:
        raise ValueError(
            f"boxes must have shape (N, 4) or (N, 6); got {tuple(given.shape)}. "
            "For several images, flatten them and give batched_nms each box's image as its label"
        )
    rows, limit = torch.atleast_2d(given), float(limit)
    if math.isnan(limit):
        raise ValueError("nms_thresh must be a number; got NaN")
    ranks = _column(scores, "scores", rows, torch.float64)
    groups = None if labels is None else _column(labels, "labels", rows, torch.int64)
    most = min(math.ceil(most), len(rows)) if 1 <= most < math.inf else len(rows)
    if not len(rows):
        kept = rows.new_empty(0, dtype=torch.int64)
    elif _is_iou(metric):
        suppress = implementation("nms", select("nms", rows.device)).suppress
        limit = _as_compared(limit, rows.dtype if labels is None else torch.float32)
        kept = suppress(arrays.cast(rows, torch.float32), ranks, groups, limit, most)
    else:
        kept = implementation("nms", "reference").by_metric(metric, rows, ranks, groups, limit, most)
    return arrays.like(kept, boxes)


def _column(given: Array, name: str, boxes: Tensor, dtype: torch.dtype) -> Tensor:
    values = arrays.tensor(given, name).detach()
    if values.numel() != len(boxes) or values.squeeze().dim() > 1:
        raise ValueError(
            f"boxes and {name} should have same length; got shapes {tuple(boxes.shape)} and {tuple(values.shape)}"
        )
    wide = torch.float32 if dtype is torch.float64 and boxes.device.type == "mps" else dtype  # which has no float64
    return values.to(boxes.device, wide).reshape(-1)


def _is_iou(metric: Metric) -> bool:
    origin = getattr(metric, "__module__", None), getattr(metric, "__qualname__", None)
    return metric is box_iou or origin == ("monai.data.box_utils", "box_iou")


def _as_compared(limit: float, dtype: torch.dtype) -> float:
    """MONAI finds the IoU in float32, but for float64 boxes without labels it does not round the threshold."""
    limit = min(max(limit, -2.0), 2.0)
    rounded = np.float32(limit)
    return float(
        np.nextafter(rounded, np.float32(-3)) if dtype is torch.float64 and float(rounded) > limit else rounded
    )
