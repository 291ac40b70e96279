"""The op behind IoU, GIoU and area. reference/box_overlap.py defines it.

Boxes are (batch, count, 4 or 6) corners, both in float32 or both in float64. The result is (batch, N, M), or
(batch, N, 1) for paired boxes. A backend has `overlap`, and `gradient` with respect to the first boxes.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from fastcore._backends.select import module, select, unrecorded

IOU, GIOU, AREA = range(3)  # AREA is paired, and ignores the second boxes
EPSILON = torch.finfo(torch.float32).eps  # MONAI adds it to each denominator
INVERTED = "Given boxes has invalid values. The box size must be non-negative."  # MONAI's words, which users filter on


def bad_boxes(inverted: bool) -> ValueError:
    if inverted:
        return ValueError(f"{INVERTED} Expected corners, low before high; convert_box_to_standard_mode makes them")
    return ValueError("Box area is NaN or Inf. Expected finite coordinates")


def overlap(first: Tensor, second: Tensor, measure: int, paired: bool) -> Tensor:
    if not (unrecorded(first) and unrecorded(second)):
        return _definition(first, second, measure, paired)
    backend = module("box_overlap", select("box_overlap", first.device))
    values = backend.overlap(first, second, measure, paired)
    if (first.requires_grad or second.requires_grad) and torch.is_grad_enabled():
        first, second = (t.clone() if t.is_inference() else t for t in (first, second))  # or autograd would refuse
        values = _Attach.apply(first, second, (values, backend, measure, paired))
    return values


def _definition(first: Tensor, second: Tensor, measure: int, paired: bool) -> Tensor:
    from fastcore._backends.reference.box_overlap import definition

    return definition(first, second, measure, paired)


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
        if torch.is_grad_enabled() or not unrecorded(upstream):  # double backward, or batched gradients
            backend = module("box_overlap", "reference")
        by_first = by_second = None
        if ctx.needs_input_grad[0]:
            by_first = backend.gradient(first, second, measure, paired, upstream)
        if ctx.needs_input_grad[1] and measure != AREA:  # the measures are symmetric
            by_second = backend.gradient(second, first, measure, paired, upstream if paired else upstream.mT)
        return by_first, by_second, None
