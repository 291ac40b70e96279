"""Greedy non-maximum suppression, a block of candidates at a time.

Boxes are (N, 4 or 6) float32 corners, scores float64 and labels int64. The result is the kept boxes' indices, best
first. A box that is not finite overlaps nothing.
"""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from fastcore._ops.box_overlap.reference import definition
from fastcore._ops.box_overlap.spec import IOU, bad_boxes

_BLOCK = 1024  # memory is this times the number of boxes


def suppress(boxes: Tensor, scores: Tensor, labels: Tensor | None, limit: float, most: int) -> Tensor:
    return in_blocks(definition, boxes, scores, labels, limit, most)


def in_blocks(
    overlap: Callable[..., Tensor], boxes: Tensor, scores: Tensor, labels: Tensor | None, limit: float, most: int
) -> Tensor:
    def clashes(these: Tensor, those: Tensor) -> Tensor:
        found = overlap(boxes[None, these], boxes[None, those], IOU, False)[0] > limit
        return found if labels is None else found & (labels[these, None] == labels[those])

    if (torch.gt(*boxes.chunk(2, 1)).any(1) & boxes.isfinite().all(1)).any():
        raise bad_boxes(inverted=True)
    order = scores.argsort(descending=True, stable=True)
    kept = order[:0]
    for block in order.split(_BLOCK):
        block = block[~clashes(kept, block).any(0)]
        beats = clashes(block, block).triu(1)
        # A box lives if no living box beats it. Each round settles at least one more link of the longest chain.
        alive = torch.ones_like(block, dtype=torch.bool)
        while not torch.equal(alive, alive := ~(beats & alive[:, None]).any(0)):
            pass
        kept = torch.cat([kept, block[alive]])
        if len(kept) >= most:
            break
    return kept[:most]


def by_metric(
    metric: Callable[..., Tensor], boxes: Tensor, scores: Tensor, labels: Tensor | None, limit: float, most: int
) -> Tensor:
    """With a user's measure, which is called as MONAI calls it: on the boxes that are left, and the best of them."""
    kept: list[Tensor] = []
    left, finite = scores.argsort(descending=True, stable=True), boxes.isfinite().all(1)
    while len(left) and len(kept) < most:
        kept.append(left[0].clone())  # a view would keep all of `left` alive
        stays = torch.ones_like(left, dtype=torch.bool)
        if (measured := finite[left])[0]:
            overlaps = metric(boxes[left[measured]], boxes[left[:1]])
            stays[measured] = torch.as_tensor(overlaps, device=left.device).flatten() <= limit
        if labels is not None:
            stays |= labels[left] != labels[left[0]]
        left = left[1:][stays[1:]]
    return torch.stack(kept)
