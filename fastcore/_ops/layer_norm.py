"""Layer norm over the last axis, with the results of `torch.native_layer_norm`.

torch's kernel has a large fixed cost for each row, which is most of its time on a transformer with few channels.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from fastcore._ops.buffers import new_empty
from fastcore._ops.memory import dense, kernel_gradient
from fastcore._ops.select import extension, implementation, select, threads
from fastcore._ops.transposition import contiguous

Results = tuple[Tensor, Tensor, Tensor]  # the output, and each row's mean and reciprocal standard deviation


def layer_norm(input: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float) -> Results:
    """For plain float32 tensors in eager mode."""
    return implementation("layer_norm", select("layer_norm", input.device)).normalize(input, weight, bias, eps)


def reference_normalize(input: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float) -> Results:
    return torch.native_layer_norm(input, input.shape[-1:], weight, bias, eps)


def cpu_normalize(input: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float) -> Results:
    return _LayerNorm.apply(input, weight, bias, eps)


class _LayerNorm(torch.autograd.Function):
    """It saves what torch's node does, in that order, so a checkpoint may recompute one with the other."""

    @staticmethod
    def forward(ctx: Any, input: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float) -> Results:
        output, (mean, scale) = new_empty(input, input.shape), (input.new_empty(*input.shape[:-1], 1) for _ in range(2))
        shift = input.new_zeros(input.shape[-1]) if bias is None else dense(bias)
        extension().layer_norm(*_for_kernel(input, weight, mean, scale), shift, eps, output, threads())
        ctx.save_for_backward(bias, input, weight, mean, scale)
        ctx.mark_non_differentiable(mean, scale)
        return output, mean, scale

    @staticmethod
    def backward(ctx: Any, upstream: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
        (bias, input, weight, mean, scale), needed = ctx.saved_tensors, ctx.needs_input_grad[:3]
        width = input.shape[-1:]
        if (plain := kernel_gradient(upstream)) is None:
            found = torch.ops.aten.native_layer_norm_backward(upstream, input, width, mean, scale, weight, bias, needed)
        else:
            found = new_empty(input, input.shape), input.new_empty(width), input.new_empty(width)
            extension().layer_norm_gradients(
                *_for_kernel(input, weight, mean, scale), dense(contiguous(plain)), *found, threads()
            )
        return *(gradient if wanted else None for gradient, wanted in zip(found, needed, strict=True)), None


def _for_kernel(input: Tensor, weight: Tensor | None, mean: Tensor, scale: Tensor) -> list[Tensor]:
    weight = input.new_ones(input.shape[-1]) if weight is None else weight
    return [dense(t) for t in (contiguous(input), weight, mean, scale)]
