"""The Dice op in csrc/dice.cpp. The arguments are those of reference.py."""

import torch
from torch import Tensor

from fastcore._ops.dice.spec import DiceSpec, Weights, class_index_error
from fastcore._ops.extension import _C
from fastcore._ops.memory import readable
from fastcore._ops.select import threads


def sums(logits: Tensor, labels: Tensor, pos_weight: Tensor | None, spec: DiceSpec) -> tuple[Tensor, float]:
    totals = logits.new_empty((logits.shape[1], 4), dtype=torch.float64)
    found = _C.dice_sums(readable(logits), readable(labels), _weight(pos_weight), spec, totals, threads())
    return totals, _checked_max_label(found, logits)


def forward(logits: Tensor, labels: Tensor, weights: Weights, spec: DiceSpec, loss: Tensor, sum_grads: Tensor) -> float:
    dice, term, positive = map(_weight, weights)
    found = _C.dice_forward(readable(logits), readable(labels), dice, term, positive, spec, loss, sum_grads, threads())
    return _checked_max_label(found, logits)


def backward(
    logits: Tensor,
    labels: Tensor,
    pos_weight: Tensor | None,
    spec: DiceSpec,
    sum_grads: Tensor,
    grad_output: Tensor,
    gradient: Tensor,
) -> None:
    inputs = readable(logits), readable(labels), _weight(pos_weight)
    _C.dice_backward(*inputs, spec, sum_grads, readable(grad_output), gradient, threads())


def _weight(weight: Tensor | None) -> Tensor | None:
    return None if weight is None else readable(weight)


def _checked_max_label(found: tuple[float, float | None], logits: Tensor) -> float:
    """C++ returns the largest value in a mask, and a class index that is out of range if it met one."""
    max_label, invalid = found
    if invalid is not None:
        raise class_index_error(invalid, logits.shape[1])
    return max_label
