"""Runs a convolution layer."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from fastcore._compat.saved_tensors import recomputing, version
from fastcore._ops.convolution import convolve
from fastcore._ops.convolution.spec import Geometry
from fastcore._ops.convolution.table import choose
from fastcore._ops.norm import recomputation
from fastcore.nn._known import CONVOLUTIONS
from fastcore.nn._region import current, is_dense_tensor

MIN_MULTIPLICATIONS = 1 << 21  # below this, even choosing a kernel would slow the layer


def unsupported_options(layer: Any, weight: Tensor) -> str | None:
    """Why torch runs this convolution whatever its input is, or None."""
    if not weight.is_cpu:
        return "convolutions are replaced only on the CPU"
    if layer.padding_mode != "zeros":
        return f"its padding mode is {layer.padding_mode!r}"
    if _padding(layer) is None:
        return "it pads one side more than the other"
    if type(weight) not in (Tensor, nn.Parameter):
        return "its weight is a tensor subclass"
    return None


def _padding(layer: Any) -> tuple[int, ...] | None:
    if not isinstance(layer.padding, str):
        return layer.padding
    totals = [
        step * (size - 1) * (layer.padding == "same")
        for size, step in zip(layer.kernel_size, layer.dilation, strict=True)
    ]
    return None if any(total % 2 for total in totals) else tuple(total // 2 for total in totals)


def _fallback_reason(layer: Any, weight: Tensor, input: Any) -> str | None:
    if not is_dense_tensor(input) or not input.is_cpu:
        return "its input is not a plain CPU tensor"
    if input.numel() * weight.numel() < MIN_MULTIPLICATIONS * layer.in_channels:
        return "its input is small, so torch's layer is faster"
    if torch.is_autocast_enabled("cpu"):
        return "autocast is on"
    if input.dim() != CONVOLUTIONS[type(layer)] + 2:
        return "its input has no batch axis"
    # torch would return a channels-last tensor, on which the caller may rely.
    if current.region is None and any(not t.is_contiguous() and t.stride(1) == 1 for t in (input, weight)):
        return "it is channels-last, and its caller's forward is not known"
    return unsupported_options(layer, weight)


def run_convolution(layer: Any, input: Any, weight: Tensor | None = None) -> Tensor:
    """Run the layer. If its input is the latest norm's output, the backward pass recomputes that to save memory."""
    weight, region = layer.weight if weight is None else weight, current.region
    unchanged = region and input is region.norm_output and version(input) == region.norm_output_version
    if unchanged and (recompute := recomputation(input)):
        with recomputing(input, recompute):
            return _convolve(layer, weight, input)
    return _convolve(layer, weight, input)


def run_with_shortcut(layer: Any, input: Any) -> Tensor:
    """`layer(input) + input`. Adding the identity to the kernel saves a pass over the image in each direction."""
    if _fallback_reason(layer, layer.weight, input) or not _takes_identity(layer):
        return run_convolution(layer, input) + input
    identity = torch.zeros_like(layer.weight)
    identity[(..., *layer.padding)].fill_diagonal_(1)
    return run_convolution(layer, input, layer.weight + identity)


def _takes_identity(layer: Any) -> bool:
    """Whether the kernel's centre maps each voxel to itself, with enough precision to carry the input."""
    return (
        not layer.transposed
        and layer.weight.shape == (layer.in_channels, layer.in_channels, *layer.kernel_size)
        and layer.padding == tuple((size - 1) / 2 for size in layer.kernel_size)
        and {layer.groups, *layer.stride, *layer.dilation} == {1}
        and layer.weight.dtype == torch.float32
        and torch.backends.mkldnn.conv.fp32_precision in ("none", "ieee")  # type: ignore[attr-defined]
    )


def _convolve(layer: Any, weight: Tensor, input: Tensor) -> Tensor:
    kernels, text = (), _fallback_reason(layer, weight, input)
    if not text:
        options = (layer.stride, _padding(layer), layer.transposed, layer.output_padding, layer.dilation, layer.groups)
        kernels, text = choose(input, weight, layer.bias, geometry := Geometry(*options))
    if current.note:
        current.note(layer, bool(kernels), text)
    if kernels:
        return convolve(input, weight, layer.bias, geometry, kernels)
    return (
        layer.forward(input)
        if _fallback_reason(layer, weight, input)
        else torch.convolution(input, weight, layer.bias, *geometry.torch_arguments())
    )
