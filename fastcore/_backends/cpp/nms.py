"""Non-maximum suppression in csrc/nms.cpp. The arguments are those of reference/nms.py."""

from __future__ import annotations

import torch
from torch import Tensor

from fastcore._backends.box_overlap import bad_boxes
from fastcore._backends.cpp import _C, aligned


def suppress(boxes: Tensor, scores: Tensor, labels: Tensor | None, limit: float, most: int) -> Tensor:
    kept = torch.empty_like(scores, dtype=torch.int64)
    labels = None if labels is None else aligned(labels.contiguous())
    count = _C.nms(aligned(boxes), aligned(scores.contiguous()), labels, limit, most, kept)
    if count < 0:
        raise bad_boxes(inverted=True)
    return kept[:count].clone()
