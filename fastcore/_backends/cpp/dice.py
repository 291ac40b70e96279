"""The Dice op in csrc/dice.cpp. The arguments are those of reference/dice.py."""

from typing import Any

from torch import Tensor

from fastcore._backends.cpp import _C
from fastcore._backends.dice import DiceSpec, Weights, stray_index
from fastcore._backends.select import threads


def forward(logits: Tensor, labels: Tensor, weights: Weights, spec: DiceSpec, loss: Tensor, slopes: Tensor) -> float:
    largest, stray = _C.dice_forward(logits, labels, *weights, spec, loss, slopes, threads())
    if stray is not None:
        raise stray_index(stray, logits.shape[1])
    return largest


def backward(*arguments: Any) -> None:
    arguments += (threads(),)
    _C.dice_backward(*arguments)
