"""Non-maximum suppression."""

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
from fastcore._targets.monai.boxes import arrays
from fastcore._targets.monai.boxes.arrays import Array

Metric = Callable[..., Any]


def suppress(
    boxes: Array,
    scores: Array,
    labels: Array | None,
    iou_threshold: float,
    max_keep: int,
    metric: Metric | None,
    as_monai: bool = False,
) -> Any:
    """The kept boxes' indices. Without a `metric` it uses the IoU.

    With `as_monai`, scores are rounded to the boxes' dtype, and labels are kept apart by shifting the boxes.
    """
    # The result's length depends on the data, so this cannot be compiled. Using `disable` as a decorator would make
    # importing this module import Triton.
    if torch.compiler.is_compiling():
        return torch.compiler.disable(suppress)(boxes, scores, labels, iou_threshold, max_keep, metric, as_monai)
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
    if as_monai and count:
        if label_values is not None:
            rows, label_values = rows + label_values.to(rows)[:, None] * (rows.max() + 1), None
        score_values = _as_monai_ranks(score_values.to(rows.dtype)).double()
    if not count:
        kept = rows.new_empty(0, dtype=torch.int64)
    elif metric is None or _is_iou(metric):
        run = implementation("nms", select("nms", rows.device)).suppress
        iou_threshold = _float32_threshold(iou_threshold, rows.dtype if labels is None else torch.float32)
        kept = run(arrays.cast(rows, torch.float32), score_values, label_values, iou_threshold, max_keep)
    else:
        kept = implementation("nms", "reference").suppress_with_metric(
            metric, rows, score_values, label_values, iou_threshold, max_keep
        )
    return arrays.wrap_like(kept, boxes)


def _as_monai_ranks(scores: Tensor) -> Tensor:
    """Scores that break ties as the installed MONAI does."""
    from fastcore._compat.releases import NMS_SORTS_STABLY  # it imports MONAI

    return scores if NMS_SORTS_STABLY else -scores.argsort(dim=0, descending=True).argsort()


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
    is_known = getattr(metric, "__module__", None) in ("monai.data.box_utils", "fastcore.boxes._overlap")
    return is_known and getattr(metric, "__qualname__", None) == "box_iou"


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
