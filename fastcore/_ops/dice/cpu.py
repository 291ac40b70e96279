"""The Dice op in csrc/dice.cpp. The arguments are those of reference.py."""

from typing import Any

import torch
from torch import Tensor

from fastcore._ops.buffers import new_empty
from fastcore._ops.dice.spec import Copies, DiceSpec, Weights, class_index_error
from fastcore._ops.extension import _C
from fastcore._ops.memory import readable
from fastcore._ops.select import threads


def sums(
    logits: Tensor, labels: Tensor, pos_weight: Tensor | None, spec: DiceSpec, copies: Copies | None = None
) -> tuple[Tensor, float]:
    totals = logits.new_empty((logits.shape[1], 4), dtype=torch.float64)
    return totals, _accumulate(_C.dice_sums, logits, labels, copies, _weight(pos_weight), spec, totals)


def forward(
    logits: Tensor,
    labels: Tensor,
    weights: Weights,
    spec: DiceSpec,
    loss: Tensor,
    sum_grads: Tensor,
    copies: Copies | None = None,
) -> float:
    return _accumulate(_C.dice_forward, logits, labels, copies, *map(_weight, weights), spec, loss, sum_grads)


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


def _accumulate(function: Any, logits: Tensor, labels: Tensor, copies: Copies | None, *arguments: Any) -> float:
    label_bytes = copies.labels if copies and copies.labels.dtype is torch.uint8 else None
    max_label, invalid_index, copied_labels = function(
        readable(logits), readable(labels), *arguments, copies and copies.logits, label_bytes, threads()
    )
    if invalid_index is not None:
        raise class_index_error(invalid_index, logits.shape[1])
    if copies and not copied_labels:
        copies.labels = new_empty(labels, labels.shape).copy_(labels)
    return max_label
