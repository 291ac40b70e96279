"""Instance, group and batch norm, fused with ReLU, LeakyReLU, PReLU, ELU, SiLU, GELU or no activation.

Each backend has three functions on contiguous or channels-last (batch, channel, ...) tensors, which reference.py
defines. `measure` finds the statistics, `normalize` applies them and the activation, and `backward` computes the
gradients from the input and the statistics. So nothing else of the input's size is saved.
"""

from __future__ import annotations

import functools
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
    input, statistics, kernels = _measured(input, spec, running, backend)
    if not torch.is_grad_enabled():
        return kernels.normalize(input, statistics, spec, parameters)
    # The backward pass computes the output again, for which the weight and the bias must be those of now.
    weight, bias = (tensor if tensor is None else tensor.clone() for tensor in parameters[:2])
    saved = (None, None, parameters.weight if spec.saves_weight else None, None, None)
    return _NormFunction.apply(input, weight, bias, parameters.slope, (spec, statistics, kernels, saved))


def native_norm(
    input: Tensor, spec: NormSpec, parameters: Parameters, running: Running, backend: str | None = None
) -> tuple[Tensor, Tensor, Tensor]:
    """For float32 without an activation: the results of `torch.native_batch_norm`, or of `torch.native_group_norm`.

    It saves the same tensors as they do, so that activation checkpointing may recompute either with the other.
    """
    input, statistics, kernels = _measured(input, spec, running, backend)
    moments = statistics[0, : 0 if spec.fixed else None] if spec.over_batch else statistics
    mean, inverse_std = moments[..., 0].contiguous(), moments[..., 2].contiguous()
    saved = (running.mean, running.var, parameters.weight, mean, inverse_std)
    return _NormFunction.apply(input, *parameters, (spec, statistics, kernels, saved)), mean, inverse_std


def _measured(input: Tensor, spec: NormSpec, running: Running, backend: str | None) -> tuple[Tensor, Tensor, Any]:
    """The input as the kernels take it, its statistics, and the kernels."""
    if input.dtype not in FLOATS:
        raise TypeError(f"the input must be float32, float16 or bfloat16; got {input.dtype}")
    if is_unreadable(input):
        input = input.clone()
    if not input.is_contiguous() and not input.movedim(1, -1).is_contiguous():
        input = input.contiguous()
    kernels = implementation("norm", backend or select("norm", input.device))
    return input, kernels.measure(input.detach(), spec, running), kernels


def recomputation(output: Tensor) -> Callable[[], Tensor] | None:
    """If `norm` returned this tensor, a function that computes it again in the backward pass from what `norm` saved.

    It takes one pass over the input, so the next layer need not save the tensor. The tensor must not have been changed.
    """
    node: Any = output.grad_fn
    if not isinstance(getattr(node, "spec", None), NormSpec):
        return None

    def recompute() -> Tensor:
        input, parameters, _ = _saved(node)
        with torch.no_grad():
            return node.kernels.normalize(input, node.statistics, node.spec, parameters)

    return recompute


def _saved(node: Any) -> tuple[Tensor, Parameters, Tensor | None]:
    """The input and the parameters, laid out as in the forward pass; and the weight as it is now, if that was saved."""
    input, _, _, current_weight, _, _, slope = node.saved_tensors
    parameters = Parameters(*(tensor if tensor is None else tensor.contiguous() for tensor in (*node.affine, slope)))
    return _laid_out(as_plain_tensor(input), node.strides), parameters, current_weight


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
        ctx.spec, ctx.statistics, ctx.kernels, saved = rest
        ctx.strides, ctx.affine = input.stride(), (weight, bias)
        ctx.save_for_backward(input, *saved, slope)
        return ctx.kernels.normalize(input, ctx.statistics, ctx.spec, Parameters(weight, bias, slope))

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        (input, parameters, current), kernels = _saved(ctx), ctx.kernels
        if type(grad_output).__torch_dispatch__ is Tensor.__torch_dispatch__:  # a MetaTensor's memory is ordinary
            grad_output = as_plain_tensor(grad_output)
        if torch.is_grad_enabled() or not is_plain_eager(grad_output):  # double backward, or batched gradients
            kernels = reference
        else:
            grad_output = _laid_out(grad_output, ctx.strides)
        backward = functools.partial(kernels.backward, input, ctx.statistics, ctx.spec, parameters)
        needed, weight = ctx.needs_input_grad[:4], parameters.weight
        # After an edit through `.data`, torch's input gradient has the new weight. On a GPU, looking would be a sync.
        if needed[0] and current is not None and weight is not None and input.is_cpu and not current.equal(weight):
            scaled = grad_output * (current / weight).nan_to_num(0, 0, 0).view(-1, *[1] * (input.dim() - 2))
            of_input = backward(scaled, (True, False, False, False))[0]
            return of_input, *backward(grad_output, needed)[1:], None
        return *backward(grad_output, needed), None
