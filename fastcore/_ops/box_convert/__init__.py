"""The op behind every box conversion: each output column is a weighted sum of one or two input columns."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from fastcore._compat.tracing import is_plain_eager
from fastcore._ops.box_convert.reference import clamped, definition
from fastcore._ops.box_convert.spec import Plan
from fastcore._ops.select import implementation, select


def convert(boxes: Tensor, plan: Plan) -> tuple[Tensor, bool]:
    """Convert float32 or float64 boxes.

    Also return whether any box is inverted. That is False where finding out would need a GPU sync or a graph break.
    """
    if not is_plain_eager(boxes):
        return definition(boxes, plan), False
    result, inverted = implementation("box_convert", select("box_convert", boxes.device)).convert(boxes, plan)
    if boxes.requires_grad and torch.is_grad_enabled():
        result = _ConvertFunction.apply(boxes, (result, plan))
    return result, inverted


class _ConvertFunction(torch.autograd.Function):
    """Adds boxes that a backend has already converted to the autograd graph."""

    @staticmethod
    def forward(ctx: Any, boxes: Tensor, rest: tuple[Tensor, Plan]) -> Tensor:
        result, plan = rest
        ctx.plan, ctx.was_clamped = plan, None
        if plan.low or plan.high:
            ctx.was_clamped = clamped(boxes, plan) != boxes
        return result

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, None]:
        gradient = convert(grad_output, ctx.plan.transposed())[0]
        return gradient if ctx.was_clamped is None else gradient.masked_fill(ctx.was_clamped, 0), None
