"""The op behind the Dice metric: three counts per sample and class. reference.py defines it."""

from __future__ import annotations

from torch import Tensor

from fastcore._ops.dice_metric.spec import ARGMAX, THRESHOLD
from fastcore._ops.select import implementation, select
from fastcore._ops.volume import FLOATS, READABLE, flat, uncovered


def dice_counts(prediction: Tensor, labels: Tensor, kind: int, classes: int, ignore_index: int | None) -> Tensor:
    """Count voxels per sample and class: the intersection, the predicted and the labelled.

    `kind` is one of the constants in spec.py. The result has shape (batch, classes, 3).
    """
    # The kernels compare in fp32, where close float64 logits would tie.
    fallback_reason = uncovered(prediction, FLOATS if kind in (THRESHOLD, ARGMAX) else READABLE, labels)
    backend = select("dice_metric", prediction.device, fallback_reason)
    count = implementation("dice_metric", backend if prediction.numel() else "reference").count
    return count(flat(prediction), flat(labels), kind, classes, ignore_index)
