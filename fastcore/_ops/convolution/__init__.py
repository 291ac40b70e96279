"""Convolutions on the CPU, with the arguments and the result of `torch.convolution`.

oneDNN copies each tensor into a layout of its own and back, and fills its vectors with channels, of which a medical
network has few. These kernels work on contiguous tensors, one cache-sized tile at a time. `routing.py` decides which
layers they get.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fastcore._compat.tracing import is_plain_eager
from fastcore._ops.convolution import reference
from fastcore._ops.convolution.routing import fallback_reason, passes_left_to_torch
from fastcore._ops.convolution.spec import NO_TORCH_PASSES, Geometry, TorchPasses
from fastcore._ops.select import extension, implementation, select
from fastcore._tree import as_plain_tensor


def convolution(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    transposed: bool,
    output_padding: Sequence[int],
    groups: int,
) -> Tensor:
    """`torch.convolution` of a batch of 2-D or 3-D images, by the path that `route` names."""
    geometry = Geometry(tuple(stride), tuple(padding), bool(transposed), tuple(output_padding))
    if _fallback_reason(input, weight, bias, geometry, dilation, groups):
        return torch.convolution(input, weight, bias, stride, padding, dilation, transposed, output_padding, groups)
    return convolve(
        input, weight, bias, geometry, passes_left_to_torch(input.shape, weight.shape, geometry, extension().isa())
    )


def route(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    transposed: bool,
    output_padding: Sequence[int],
    groups: int,
) -> str:
    """The path that `convolution` takes with these arguments, in a few words."""
    geometry = Geometry(tuple(stride), tuple(padding), bool(transposed), tuple(output_padding))
    reason = _fallback_reason(input, weight, bias, geometry, dilation, groups)
    if reason:
        return f"torch's convolution, since {reason}"
    by_torch = passes_left_to_torch(input.shape, weight.shape, geometry, extension().isa())
    names = [name for name, is_left in zip(("output", "input's gradient"), by_torch, strict=True) if is_left]
    return "fastcore's convolution" + (f", with torch's for the {' and the '.join(names)}" if names else "")


def convolve(
    input: Tensor, weight: Tensor, bias: Tensor | None, geometry: Geometry, by_torch: TorchPasses = NO_TORCH_PASSES
) -> Tensor:
    """The op itself, on the selected backend, whether or not torch would be faster."""
    backend = implementation("convolution", select("convolution", input.device))
    output: Tensor
    if torch.is_grad_enabled() and any(tensor is not None and tensor.requires_grad for tensor in (input, weight, bias)):
        output = _Convolution.apply(input, weight, bias, geometry, backend, by_torch)
    else:
        output = _forward(input, weight, bias, geometry, backend, by_torch)
    return output


def _fallback_reason(
    input: Tensor, weight: Tensor, bias: Tensor | None, geometry: Geometry, dilation: Sequence[int], groups: int
) -> str | None:
    if groups != 1 or tuple(dilation) != (1,) * len(geometry.stride):
        return "it is grouped or dilated"
    return fallback_reason(input, weight, bias, geometry)


def _forward(
    input: Tensor, weight: Tensor, bias: Tensor | None, geometry: Geometry, backend: Any, by_torch: TorchPasses
) -> Any:
    if by_torch.output:
        return torch.convolution(input, weight, bias, *geometry.torch_arguments())
    return backend.forward(input, weight, bias, geometry)


class _Convolution(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        input: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        geometry: Geometry,
        backend: Any,
        by_torch: TorchPasses,
    ) -> Any:
        ctx.save_for_backward(input, weight)
        ctx.geometry, ctx.backend, ctx.by_torch = geometry, backend, by_torch
        return _forward(input, weight, bias, geometry, backend, by_torch)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        if type(upstream).__torch_dispatch__ is Tensor.__torch_dispatch__:  # a MetaTensor's memory is ordinary
            upstream = as_plain_tensor(upstream)
        # Grad mode is on under create_graph, and autograd can differentiate only torch's ops again.
        backend = reference if torch.is_grad_enabled() or not is_plain_eager(upstream) else ctx.backend
        input, weight = ctx.saved_tensors
        arguments, needed = (upstream, input, weight, ctx.geometry), ctx.needs_input_grad[:3]
        if needed[0] and ctx.by_torch.input_gradient and backend is not reference:
            of_input = torch.ops.aten.convolution_backward(
                upstream, input, weight, None, *ctx.geometry.torch_arguments(), [True, False, False]
            )[0]
            return of_input, *backend.backward(*arguments, (False, *needed[1:]))[1:], None, None, None
        return *backend.backward(*arguments, needed), None, None, None
