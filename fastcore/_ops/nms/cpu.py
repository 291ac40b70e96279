"""Non-maximum suppression in csrc/nms.cpp. The arguments are those of reference.py."""

from __future__ import annotations

import torch
from torch import Tensor

from fastcore._ops.box_overlap.spec import invalid_boxes_error
from fastcore._ops.extension import _C
from fastcore._ops.memory import readable


def suppress(boxes: Tensor, scores: Tensor, labels: Tensor | None, iou_threshold: float, max_keep: int) -> Tensor:
    kept = torch.empty_like(scores, dtype=torch.int64)
    labels = None if labels is None else readable(labels.contiguous())
    count = _C.nms(readable(boxes), readable(scores.contiguous()), labels, iou_threshold, max_keep, kept)
    if count < 0:
        raise invalid_boxes_error(inverted=True)
    return kept if count == kept.numel() else kept.narrow_copy(0, 0, count)
