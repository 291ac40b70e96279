"""The op behind every box conversion: each output column is a weighted sum of one or two input columns."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastcore._backends.select import module, select, unrecorded

Numbers = tuple[float, ...]


class Plan(NamedTuple):
    """One entry for each of 4 or 6 columns; later columns pass through. csrc/box_convert.cpp reads this order.

    With x the input clamped between `low` and `high`, a column of the output is
    (first_weight x[first] + second_weight x[second]) / divisor * factor + offset.
    """

    first: tuple[int, ...]
    second: tuple[int, ...]  # -1 for none: a weight of zero would let a NaN through
    first_weight: Numbers
    second_weight: Numbers
    partner: tuple[int, ...] | None = None  # an input column that must not be smaller
    low: Numbers | None = None
    high: Numbers | None = None
    divisor: Numbers | None = None
    factor: Numbers | None = None
    offset: Numbers | None = None

    def transposed(self) -> Plan:
        """Takes the output's gradient to that of the clamped input. No column is read more than twice."""
        reads: list[list[tuple[int, float]]] = [[] for _ in self.first]
        for c in range(len(reads)):
            scale = (self.factor[c] if self.factor else 1.0) / (self.divisor[c] if self.divisor else 1.0)
            reads[self.first[c]].append((c, self.first_weight[c] * scale))
            if self.second[c] >= 0:
                reads[self.second[c]].append((c, self.second_weight[c] * scale))
        return Plan.of(reads)

    @staticmethod
    def of(sums: list[list[tuple[int, float]]]) -> Plan:
        """From each output column's one or two (input column, weight) terms."""
        first, first_weight = zip(*(terms[0] for terms in sums), strict=True)
        second, second_weight = zip(*(terms[1] if terms[1:] else (-1, 0.0) for terms in sums), strict=True)
        return Plan(first, second, first_weight, second_weight)


def convert(boxes: Tensor, plan: Plan) -> tuple[Tensor, bool]:
    """Of float32 or float64 boxes: the result, and whether one is inverted, where that is free to know."""
    if not unrecorded(boxes):
        from fastcore._backends.reference.box_convert import definition

        return definition(boxes, plan), False
    result, inverted = module("box_convert", select("box_convert", boxes.device)).convert(boxes, plan)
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
            from fastcore._backends.reference.box_convert import clamped

            ctx.cut = clamped(boxes, plan) != boxes
        return result

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None]:
        gradient = convert(upstream, ctx.plan.transposed())[0]
        return gradient if ctx.cut is None else gradient.masked_fill(ctx.cut, 0), None
