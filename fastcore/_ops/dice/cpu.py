"""The Dice op in csrc/dice.cpp. The arguments are those of reference.py."""

import torch
from torch import Tensor

from fastcore._ops.dice.spec import DiceSpec, Weights, stray_index
from fastcore._ops.extension import _C
from fastcore._ops.memory import readable
from fastcore._ops.select import threads


def sums(logits: Tensor, labels: Tensor, pos_weight: Tensor | None, spec: DiceSpec) -> tuple[Tensor, float]:
    gathered = logits.new_empty((logits.shape[1], 4), dtype=torch.float64)
    seen = _C.dice_sums(readable(logits), readable(labels), _weight(pos_weight), spec, gathered, threads())
    return gathered, _largest(*seen, logits)


def forward(logits: Tensor, labels: Tensor, weights: Weights, spec: DiceSpec, loss: Tensor, slopes: Tensor) -> float:
    dice, term, positive = map(_weight, weights)
    seen = _C.dice_forward(readable(logits), readable(labels), dice, term, positive, spec, loss, slopes, threads())
    return _largest(*seen, logits)


def backward(
    logits: Tensor,
    labels: Tensor,
    pos_weight: Tensor | None,
    spec: DiceSpec,
    slopes: Tensor,
    upstream: Tensor,
    gradient: Tensor,
) -> None:
    inputs = readable(logits), readable(labels), _weight(pos_weight)
    _C.dice_backward(*inputs, spec, slopes, readable(upstream), gradient, threads())


def _weight(weight: Tensor | None) -> Tensor | None:
    return None if weight is None else readable(weight)


def _largest(largest: float, stray: float | None, logits: Tensor) -> float:
    if stray is not None:
        raise stray_index(stray, logits.shape[1])
    return largest
