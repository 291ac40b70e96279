"""Greedy non-maximum suppression, a block of candidates at a time.

Boxes are (N, 4 or 6) float32 corners, scores float64 and labels int64. The result is the kept boxes' indices, best
first. A box that is not finite overlaps nothing.
"""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from fastcore._ops.box_overlap.reference import definition
from fastcore._ops.box_overlap.spec import IOU, invalid_boxes_error

_BLOCK = 1024  # memory is this times the number of boxes


def suppress(boxes: Tensor, scores: Tensor, labels: Tensor | None, iou_threshold: float, max_keep: int) -> Tensor:
    return suppress_in_blocks(definition, boxes, scores, labels, iou_threshold, max_keep)


def suppress_in_blocks(
    overlap: Callable[..., Tensor],
    boxes: Tensor,
    scores: Tensor,
    labels: Tensor | None,
    iou_threshold: float,
    max_keep: int,
) -> Tensor:
    def overlaps_too_much(these: Tensor, those: Tensor) -> Tensor:
        found = overlap(boxes[None, these], boxes[None, those], IOU, False)[0] > iou_threshold
        return found if labels is None else found & (labels[these, None] == labels[those])

    if (torch.gt(*boxes.chunk(2, 1)).any(1) & boxes.isfinite().all(1)).any():
        raise invalid_boxes_error(inverted=True)
    order = scores.argsort(descending=True, stable=True)
    kept = order[:0]
    for block in order.split(_BLOCK):
        block = block[~overlaps_too_much(kept, block).any(0)]
        suppresses = overlaps_too_much(block, block).triu(1)
        # A box is kept if no kept box before it suppresses it. Iterate to that fixed point: each round settles at least
        # one more box of the longest chain of suppressions.
        alive = torch.ones_like(block, dtype=torch.bool)
        while not torch.equal(alive, alive := ~(suppresses & alive[:, None]).any(0)):
            pass
        kept = torch.cat([kept, block[alive]])
        if len(kept) >= max_keep:
            break
    return kept[:max_keep]


def suppress_with_metric(
    metric: Callable[..., Tensor],
    boxes: Tensor,
    scores: Tensor,
    labels: Tensor | None,
    iou_threshold: float,
    max_keep: int,
) -> Tensor:
    """Suppress with a user's overlap metric. As in MONAI, it gets the remaining boxes and the best of them."""
    kept: list[Tensor] = []
    remaining, finite = scores.argsort(descending=True, stable=True), boxes.isfinite().all(1)
    while len(remaining) and len(kept) < max_keep:
        kept.append(remaining[0].clone())  # a view would keep all of `remaining` alive
        stays = torch.ones_like(remaining, dtype=torch.bool)
        if (measured := finite[remaining])[0]:
            overlaps = metric(boxes[remaining[measured]], boxes[remaining[:1]])
            stays[measured] = torch.as_tensor(overlaps, device=remaining.device).flatten() <= iou_threshold
        if labels is not None:
            stays |= labels[remaining] != labels[remaining[0]]
        remaining = remaining[1:][stays[1:]]
    return torch.stack(kept)
