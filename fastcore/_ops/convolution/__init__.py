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
from fastcore._ops.convolution import reference
from fastcore._ops.convolution.spec import PASSES, Geometry
from fastcore._ops.select import implementation, select
from fastcore._tree import as_plain_tensor


def convolve(
    input: Tensor, weight: Tensor, bias: Tensor | None, geometry: Geometry, kernels: Sequence[Any] = ()
) -> Tensor:
    """Run the kernels that `table.choose` gave. Without any, the selected backend runs every pass."""
    kernels = kernels or [implementation("convolution", select("convolution", input.device))] * len(PASSES)
    if torch.is_grad_enabled() and any(tensor is not None and tensor.requires_grad for tensor in (input, weight, bias)):
        return _Convolution.apply(input, weight, bias, geometry, kernels)
    return kernels[0].forward(input, weight, bias, geometry)


class _Convolution(torch.autograd.Function):
    """It saves just what torch's node does, so that activation checkpointing may recompute either with the other."""

    @staticmethod
    def forward(
        ctx: Any, input: Tensor, weight: Tensor, bias: Tensor | None, geometry: Geometry, kernels: Sequence[Any]
    ) -> Any:
        ctx.save_for_backward(input, weight)
        ctx.geometry, ctx.kernels = geometry, kernels[1:]
        return kernels[0].forward(input, weight, bias, geometry)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        if type(upstream).__torch_dispatch__ is Tensor.__torch_dispatch__:  # a MetaTensor's memory is ordinary
            upstream = as_plain_tensor(upstream)
        # Grad mode is on under create_graph, and autograd can differentiate only torch's ops again.
        kernels: Any = [reference] * 3 if torch.is_grad_enabled() or not is_plain_eager(upstream) else ctx.kernels
        wanted = [kernel if needed else None for kernel, needed in zip(kernels, ctx.needs_input_grad, strict=False)]
        arguments = (upstream, *map(as_plain_tensor, ctx.saved_tensors), ctx.geometry)
        found = {
            kernel: kernel.backward(*arguments, [each is kernel for each in wanted])
            for kernel in dict.fromkeys(filter(None, wanted))
        }
        return *(kernel and found[kernel][index] for index, kernel in enumerate(wanted)), None, None
