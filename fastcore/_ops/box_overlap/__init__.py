"""The op behind IoU, GIoU and area. reference.py defines it.

Boxes are (batch, count, 4 or 6) corners, both in float32 or both in float64. The result is (batch, N, M) for all
pairs. If `paired`, each box is measured only with the one at the same index, and the result is (batch, N, 1).
A backend has `overlap`, and `gradient` with respect to the first boxes.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from fastcore._compat.tracing import is_plain_eager
from fastcore._ops.box_overlap.reference import definition
from fastcore._ops.box_overlap.spec import AREA
from fastcore._ops.select import implementation, select


def overlap(first: Tensor, second: Tensor, measure: int, paired: bool) -> Tensor:
    if not (is_plain_eager(first) and is_plain_eager(second)):
        return definition(first, second, measure, paired)
    backend = implementation("box_overlap", select("box_overlap", first.device))
    values = backend.overlap(first, second, measure, paired)
    if (first.requires_grad or second.requires_grad) and torch.is_grad_enabled():
        if measure == AREA:  # MONAI saves only the sides, so the caller may overwrite the boxes
            first = second = first.clone()
        first, second = (t.clone() if t.is_inference() else t for t in (first, second))  # autograd cannot save those
        values = _OverlapFunction.apply(first, second, (values, backend, measure, paired))
    return values


class _OverlapFunction(torch.autograd.Function):
    """Adds values that a backend has already computed to the autograd graph."""

    @staticmethod
    def forward(ctx: Any, first: Tensor, second: Tensor, rest: tuple[Any, ...]) -> Tensor:
        values, ctx.backend, *ctx.options = rest
        ctx.save_for_backward(first, second)
        return values

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, Tensor | None, None]:
        (first, second), (measure, paired), backend = ctx.saved_tensors, ctx.options, ctx.backend
        if torch.is_grad_enabled() or not is_plain_eager(grad_output):  # double backward, or batched gradients
            backend = implementation("box_overlap", "reference")
        grad_first = grad_second = None
        if ctx.needs_input_grad[0]:
            grad_first = backend.gradient(first, second, measure, paired, grad_output)
        if ctx.needs_input_grad[1] and measure != AREA:  # the measures are symmetric
            grad_second = backend.gradient(second, first, measure, paired, grad_output if paired else grad_output.mT)
        return grad_first, grad_second, None
