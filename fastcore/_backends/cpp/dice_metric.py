"""The Dice metric's counts in csrc/dice_metric.cpp. The arguments are those of reference/dice_metric.py."""

import torch
from torch import Tensor

from fastcore._backends.cpp import _C, aligned
from fastcore._backends.select import threads


def count(prediction: Tensor, labels: Tensor, reading: int, classes: int, ignore_index: int | None) -> Tensor:
    counts = prediction.new_empty((len(prediction), classes, 3), dtype=torch.float64)
    _C.dice_count(aligned(prediction), aligned(labels), reading, ignore_index, counts, threads())
    return counts
