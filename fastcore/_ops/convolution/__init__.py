"""Convolutions on the CPU, with the result of `torch.convolution`.

oneDNN copies each tensor into a layout of its own and back, and fills its vectors with channels, of which a medical
network has few. These kernels work on contiguous tensors, one cache-sized tile at a time. `table.py` decides which
layers they get.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fastcore._compat.tracing import is_plain_eager
from fastcore._ops.convolution import products, reference
from fastcore._ops.convolution.spec import PASSES, Geometry
from fastcore._ops.memory import dense, kernel_gradient
from fastcore._ops.norm.spec import Prologue
from fastcore._ops.select import implementation, select
from fastcore._tree import as_plain_tensor


def convolve(
    input: Tensor, weight: Tensor, bias: Tensor | None, geometry: Geometry, kernels: Sequence[Any] = ()
) -> Tensor:
    """Run the kernels that `table.choose` gave. Without any, the selected backend runs every pass."""
    kernels = kernels or [implementation("convolution", select("convolution", input.device))] * len(PASSES)
    if torch.is_grad_enabled() and any(tensor is not None and tensor.requires_grad for tensor in (input, weight, bias)):
        return _Convolution.apply(input, weight, bias, geometry, kernels, None)
    return kernels[0].forward(input, weight, bias, geometry)


def convolve_normalized(
    input: Tensor,
    source: Tensor,
    prologue: Prologue,
    weight: Tensor,
    bias: Tensor | None,
    geometry: Geometry,
    kernels: Sequence[Any],
) -> Tensor:
    """`convolve`, for what `deferred_norm` made of `source`. The first kernel must be one that `takes_prologue`."""
    if input is source:
        return kernels[0].forward(source, weight, bias, geometry, prologue)
    return _Convolution.apply(input, weight, bias, geometry, kernels, (source, prologue))


def convolve_and_pass_on(
    input: Tensor, weight: Tensor, bias: Tensor | None, geometry: Geometry, kernels: Sequence[Any]
) -> tuple[Tensor, Tensor]:
    """`convolve`, and an alias of the input for a shortcut, whose gradient is then added without a pass of its own.

    The layer must be one that `may_pass_on`.
    """
    return _PassingConvolution.apply(input, weight, bias, geometry, kernels, None)


def may_pass_on(input: Tensor, geometry: Geometry, kernels: Sequence[Any]) -> bool:
    has_gradient = input.requires_grad and torch.is_grad_enabled()
    return has_gradient and kernels[1] is products and products.takes_addend(geometry)


class _Convolution(torch.autograd.Function):
    """It saves just what torch's node does, so that activation checkpointing may recompute either with the other."""

    @staticmethod
    def forward(
        ctx: Any, input: Tensor, weight: Tensor, bias: Tensor | None, geometry: Geometry, kernels: Any, norm: Any
    ) -> Any:
        ctx.geometry, ctx.kernels, ctx.prologue = geometry, kernels, norm and norm[1]
        ctx.save_for_backward(None if norm else input, weight)
        if not norm:
            return kernels[0].forward(input, weight, bias, geometry)
        ctx.stand_in = input  # which has no values, so saved-tensor hooks must not see it
        return kernels[0].forward(norm[0], weight, bias, geometry, norm[1])

    @staticmethod
    def backward(ctx: Any, upstream: Tensor, addend: Tensor | None = None) -> tuple[Tensor | None, ...]:
        if type(upstream).__torch_dispatch__ is Tensor.__torch_dispatch__:  # a MetaTensor's memory is ordinary
            upstream = as_plain_tensor(upstream)
        # Grad mode is on under create_graph, and autograd can differentiate only torch's ops again.
        kernels: Any = [reference] * 3 if torch.is_grad_enabled() or not is_plain_eager(upstream) else ctx.kernels[1:]
        wanted = [kernel if needed else None for kernel, needed in zip(kernels, ctx.needs_input_grad, strict=False)]
        (input, weight), prologue, extra = ctx.saved_tensors, ctx.prologue, {}
        if addend is not None:
            extra = {products: [None, addend]}
        elif prologue and wanted[1] is ctx.kernels[0]:  # the other passes need only the input's shape
            input, extra = prologue.read(), {wanted[1]: [prologue]}
        elif prologue:
            input = ctx.stand_in.clone() if torch.is_grad_enabled() else ctx.stand_in.detach()  # a clone has the graph
            input.data = prologue.apply(prologue.read())
        arguments = upstream, as_plain_tensor(input), as_plain_tensor(weight), ctx.geometry
        found = {
            kernel: kernel.backward(*arguments, [each is kernel for each in wanted], *extra.get(kernel, ()))
            for kernel in dict.fromkeys(filter(None, wanted))
        }
        return *(kernel and found[kernel][index] for index, kernel in enumerate(wanted)), None, None, None


class _PassingConvolution(_Convolution):
    @staticmethod
    def forward(ctx: Any, input: Tensor, *rest: Any) -> Any:
        return _Convolution.forward(ctx, input, *rest), input

    @staticmethod
    def backward(ctx: Any, upstream: Tensor, passed: Any = None) -> tuple[Tensor | None, ...]:
        addend = kernel_gradient(passed)
        if addend is not None and addend.is_contiguous() and kernel_gradient(upstream) is not None:
            return _Convolution.backward(ctx, upstream, dense(addend))
        of_input, *others = _Convolution.backward(ctx, upstream)
        return of_input + passed, *others
