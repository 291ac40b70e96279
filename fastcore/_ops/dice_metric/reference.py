"""The Dice metric's counts, on (batch, channel, voxel) tensors."""

from __future__ import annotations

import torch
from torch import Tensor

from fastcore._ops.dice_metric.spec import ARGMAX, INDICES, THRESHOLD
from fastcore._ops.labels import ignore_weights, one_hot, voxel_chunks


def count(prediction: Tensor, labels: Tensor, kind: int, classes: int, ignore_index: int | None) -> Tensor:
    parts = [_count(x, t.float(), kind, classes, ignore_index) for x, t in voxel_chunks(classes, prediction, labels)]
    wide = torch.float32 if prediction.is_mps else torch.float64
    return torch.stack(parts).sum(0, dtype=wide)


def _masks(indices: Tensor, classes: int) -> Tensor:
    """One mask per class. With one class, that class is the value 1."""
    return one_hot(indices, classes) if classes > 1 else indices == 1


def _count(x: Tensor, labels: Tensor, kind: int, classes: int, ignore_index: int | None) -> Tensor:
    if kind == ARGMAX:
        predicted = _masks(x.argmax(1, keepdim=True), classes)
    elif kind == INDICES:
        predicted = _masks(x.float(), classes)
    else:
        predicted = x >= 0 if kind == THRESHOLD else x != 0
    t = _masks(labels, classes).float() if labels.shape[1] == 1 else labels
    if ignore_index is not None:
        keep = ignore_weights(labels, ignore_index)
        predicted, t = predicted & (keep != 0), t * keep
    return torch.stack([torch.where(predicted, t, 0).sum(2), predicted.sum(2).float(), t.sum(2)], dim=2)
