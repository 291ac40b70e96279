"""The Dice metric's counts in csrc/dice_metric.cpp. The arguments are those of reference.py."""

import torch
from torch import Tensor

from fastcore._ops.extension import _C
from fastcore._ops.memory import readable
from fastcore._ops.select import threads


def count(prediction: Tensor, labels: Tensor, kind: int, classes: int, ignore_index: int | None) -> Tensor:
    counts = prediction.new_empty((len(prediction), classes, 3), dtype=torch.float64)
    _C.dice_count(readable(prediction), readable(labels), kind, ignore_index, counts, threads())
    return counts
