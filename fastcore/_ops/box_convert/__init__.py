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
    """Of float32 or float64 boxes: the result, and whether one is inverted, where that is free to know."""
    if not is_plain_eager(boxes):
        return definition(boxes, plan), False
    result, inverted = implementation("box_convert", select("box_convert", boxes.device)).convert(boxes, plan)
    if boxes.requires_grad and torch.is_grad_enabled():
        result = _Attach.apply(boxes, (result, plan))
    return result, inverted


class _Attach(torch.autograd.Function):
    """Ties a result that is already computed to its boxes."""

    @staticmethod
    def forward(ctx: Any, boxes: Tensor, rest: tuple[Tensor, Plan]) -> Tensor:
        result, plan = rest
        ctx.plan, ctx.cut = plan, None
        if plan.low or plan.high:
            ctx.cut = clamped(boxes, plan) != boxes
        return result

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None]:
        gradient = convert(upstream, ctx.plan.transposed())[0]
        return gradient if ctx.cut is None else gradient.masked_fill(ctx.cut, 0), None
