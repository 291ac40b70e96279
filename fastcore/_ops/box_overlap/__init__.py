"""The op behind IoU, GIoU and area. reference.py defines it.

Boxes are (batch, count, 4 or 6) corners, both in float32 or both in float64. The result is (batch, N, M), or
(batch, N, 1) for paired boxes. A backend has `overlap`, and `gradient` with respect to the first boxes.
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
        first, second = (t.clone() if t.is_inference() else t for t in (first, second))  # or autograd would refuse
        values = _Attach.apply(first, second, (values, backend, measure, paired))
    return values


class _Attach(torch.autograd.Function):
    """Ties values that are already computed to their boxes."""

    @staticmethod
    def forward(ctx: Any, first: Tensor, second: Tensor, rest: tuple[Any, ...]) -> Tensor:
        values, ctx.backend, *ctx.options = rest
        ctx.save_for_backward(first, second)
        return values

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, Tensor | None, None]:
        (first, second), (measure, paired), backend = ctx.saved_tensors, ctx.options, ctx.backend
        if torch.is_grad_enabled() or not is_plain_eager(upstream):  # double backward, or batched gradients
            backend = implementation("box_overlap", "reference")
        by_first = by_second = None
        if ctx.needs_input_grad[0]:
            by_first = backend.gradient(first, second, measure, paired, upstream)
        if ctx.needs_input_grad[1] and measure != AREA:  # the measures are symmetric
            by_second = backend.gradient(second, first, measure, paired, upstream if paired else upstream.mT)
        return by_first, by_second, None
