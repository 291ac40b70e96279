"""A box conversion, column by column. `Plan` has the formula."""

from __future__ import annotations

import torch
from torch import Tensor

from fastcore._ops.box_convert.spec import Plan


def convert(boxes: Tensor, plan: Plan) -> tuple[Tensor, bool]:
    boxes = boxes.detach()
    inverted = (
        plan.high_corner and boxes.is_cpu and (boxes[..., list(plan.high_corner)] < boxes[..., : len(plan.first)]).any()
    )
    return definition(boxes, plan), bool(inverted)


def definition(boxes: Tensor, plan: Plan) -> Tensor:
    given = clamped(boxes, plan).unbind(-1)
    columns = list(given)
    for c, (first, second) in enumerate(zip(plan.first, plan.second, strict=True)):
        value = plan.first_weight[c] * given[first]
        value = value + plan.second_weight[c] * given[second] if second >= 0 else value
        value = value / plan.divisor[c] if plan.divisor else value
        value = value * plan.factor[c] if plan.factor else value
        columns[c] = value + plan.offset[c] if plan.offset else value
    return torch.stack(columns, -1)


def clamped(boxes: Tensor, plan: Plan) -> Tensor:
    if not (plan.low or plan.high):
        return boxes
    columns = list(boxes.unbind(-1))
    for c in range(len(plan.first)):
        columns[c] = columns[c].clamp(plan.low[c] if plan.low else None, plan.high[c] if plan.high else None)
    return torch.stack(columns, -1)
