"""Instance, group and batch norm, fused with ReLU, LeakyReLU, PReLU or no activation.

Each backend has three functions on contiguous or channels-last (batch, channel, ...) tensors, which reference.py
defines. `measure` finds the statistics, `normalize` applies them and the activation, and `backward` computes the
gradients from the input and the statistics. So nothing else of the input's size is saved.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fastcore._compat.tracing import is_plain_eager
from fastcore._ops.memory import is_unreadable, readable
from fastcore._ops.norm import reference
from fastcore._ops.norm.spec import NormSpec, Parameters, Running
from fastcore._ops.select import implementation, select
from fastcore._ops.volume import FLOATS
from fastcore._tree import as_plain_tensor


def norm(input: Tensor, spec: NormSpec, parameters: Parameters, running: Running, backend: str | None = None) -> Tensor:
    """Normalize and activate a plain float32, float16 or bfloat16 tensor that is not empty, in eager mode.

    The output is channels-last if the input is, and contiguous otherwise.
    """
    if input.dtype not in FLOATS:
        raise TypeError(f"the input must be float32, float16 or bfloat16; got {input.dtype}")
    if is_unreadable(input):
        input = input.clone()
    if not input.is_contiguous() and not input.movedim(1, -1).is_contiguous():
        input = input.contiguous()
    kernels = implementation("norm", backend or select("norm", input.device))
    if torch.is_grad_enabled():
        return _NormFunction.apply(input, *parameters, (spec, running, kernels))
    return kernels.normalize(input, kernels.measure(input, spec, running), spec, parameters)


def recomputation(output: Tensor) -> Callable[[], Tensor] | None:
    """If `norm` returned this tensor, a function that computes it again in the backward pass from what `norm` saved.

    It takes one pass over the input, so the next layer need not save the tensor. The tensor must not have been changed.
    """
    node: Any = output.grad_fn
    if not isinstance(getattr(node, "spec", None), NormSpec):
        return None

    def recompute() -> Tensor:
        # Activation checkpointing hands out each saved tensor only once, so they are kept for the node's own turn.
        node.unpacked = input, statistics, parameters = _saved(node)
        with torch.no_grad():
            return node.kernels.normalize(input, statistics, node.spec, parameters)

    return recompute


def _saved(node: Any) -> tuple[Tensor, Tensor, Parameters]:
    """The input, the statistics and the parameters, with the strides that they had in the forward pass."""
    if node.unpacked:
        return node.unpacked
    input, statistics, *rest = node.saved_tensors
    parameters = Parameters(*(tensor if tensor is None else tensor.contiguous() for tensor in rest))
    return _laid_out(input, node.strides), statistics.contiguous(), parameters


def _laid_out(tensor: Tensor, strides: tuple[int, ...]) -> Tensor:
    """The tensor, or a copy with these strides. Gradients can have any, and so can what saved-tensor hooks return."""
    if tensor.stride() == strides:
        return readable(tensor)
    return tensor.new_empty_strided(tensor.shape, strides).copy_(tensor)


class _NormFunction(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, input: Tensor, weight: Tensor | None, bias: Tensor | None, slope: Tensor | None, rest: tuple[Any, ...]
    ) -> Tensor:
        ctx.spec, running, ctx.kernels = rest
        ctx.strides, ctx.unpacked = input.stride(), None
        statistics = ctx.kernels.measure(input, ctx.spec, running)
        ctx.save_for_backward(input, statistics, weight, bias, slope)
        return ctx.kernels.normalize(input, statistics, ctx.spec, Parameters(weight, bias, slope))

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        input, statistics, parameters = _saved(ctx)
        ctx.unpacked, kernels = None, ctx.kernels
        if type(grad_output).__name__ == "MetaTensor":  # as a loss that is computed on MetaTensors may give
            grad_output = as_plain_tensor(grad_output)
        if torch.is_grad_enabled() or not is_plain_eager(grad_output):  # double backward, or batched gradients
            kernels = reference
        else:
            grad_output = _laid_out(grad_output, ctx.strides)
        needed = ctx.needs_input_grad[:4]
        return *kernels.backward(input, statistics, ctx.spec, parameters, grad_output, needed), None
