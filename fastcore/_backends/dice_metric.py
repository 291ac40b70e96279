"""The op behind the Dice metric: three counts per sample and class. reference/dice_metric.py defines it."""

from __future__ import annotations

from torch import Tensor

from fastcore._backends.select import module, select
from fastcore._backends.volume import FLOATS, READABLE, flat, uncovered

# How a prediction is read: as nonzero masks, as class indices, or as logits for a sigmoid or a softmax.
MASKS, INDICES, THRESHOLD, ARGMAX = range(4)


def dice_counts(prediction: Tensor, labels: Tensor, reading: int, classes: int, ignore_index: int | None) -> Tensor:
    """Voxels both predicted and labelled, predicted, and labelled, in a tensor of shape (batch, classes, 3)."""
    # The kernels compare in fp32, where close float64 logits would tie.
    gap = uncovered(prediction, FLOATS if reading in (THRESHOLD, ARGMAX) else READABLE, labels)
    backend = select("dice_metric", prediction.device, gap)
    count = module("dice_metric", backend if prediction.numel() else "reference").count
    return count(flat(prediction), flat(labels), reading, classes, ignore_index)
