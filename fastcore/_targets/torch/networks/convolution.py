"""Takes torch's convolution in the dispatcher, and runs the convolution layers of a plan."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fastcore._compat.dispatch import call_taking_ops
from fastcore._compat.saved_tensors import recomputing, version
from fastcore._ops.convolution import convolve, reference, table
from fastcore._ops.convolution.spec import Geometry
from fastcore._ops.norm import recomputation
from fastcore._targets.torch.networks.check import checked
from fastcore._targets.torch.networks.state import current, is_dense, is_plain, takes
from fastcore._tree import as_plain_tensor

ONLY_ON_THE_CPU = "convolutions are replaced only on the CPU"


@takes("convolution", "_convolution")  # a traced module calls the second, which also has cuDNN's flags
def _convolution(input: Tensor, weight: Tensor, bias: Any, *options: Any) -> Tensor | None:
    call, tensors = current.call, (input, weight) if bias is None else (input, weight, bias)
    if not all(is_dense(tensor) and tensor.is_cpu for tensor in tensors):
        return call.note("convolution", False, "its tensors are not plain" if input.is_cpu else ONLY_ON_THE_CPU)
    if torch.is_autocast_enabled("cpu"):  # and has yet to cast them
        return call.note("convolution", False, "autocast is on")
    stride, padding, dilation, transposed, output_padding, groups = options[:6]
    geometry = Geometry(tuple(stride), tuple(padding), transposed, tuple(output_padding), tuple(dilation), groups)
    kernels, text = table.choose(input, weight, bias, geometry)
    if kernels[:1] == (reference,) and not (torch.is_grad_enabled() and any(t.requires_grad for t in tensors)):
        kernels, text = (), "torch's kernel is faster for its output"
    call.note("convolution", bool(kernels), text)
    if not kernels:
        return None
    run = functools.partial(convolve, as_plain_tensor(input), _plain(weight), _plain(bias), geometry, kernels)
    if not call.checker:
        return run()
    unit = (input.detach().abs().max() * weight.detach().abs().max()).nan_to_num(0, 0).item()
    return checked(call, run, lambda *t: torch.convolution(*t, *options[:6]), (input, weight, bias), input.dtype, unit)


def _plain(parameter: Any) -> Any:
    return parameter if parameter is None or is_plain(parameter) else as_plain_tensor(parameter)


def _why_not(layer: Any, input: Any) -> str | None:
    """What is clear without the trip through the dispatcher, which would slow a small layer."""
    if not is_plain(input):
        return None
    if not input.is_cpu:
        return ONLY_ON_THE_CPU
    fewest = table.fewest_multiplications(layer.groups, layer.in_channels, layer.out_channels)
    return table.SMALL if input.numel() * layer.weight.numel() < fewest * layer.in_channels else None


def run_convolution(input: Any, layer: Any, forward: Callable[[Tensor], Tensor] | None = None) -> Tensor:
    """Run the layer. If its input is the latest norm's output, the backward pass recomputes that to save memory."""
    call, reason = current.call, _why_not(layer, input)
    if reason:
        call.note("convolution", False, reason)
    latest = call.norm_output
    if latest and input is latest[0] and version(input) == latest[1] and (recompute := recomputation(input)):
        with recomputing(input, recompute):
            return call_taking_ops(not reason, forward or layer.forward, input)
    return call_taking_ops(not reason, forward or layer.forward, input)


def run_with_shortcut(input: Any, layer: Any) -> Tensor:
    """`layer(input) + input`. Adding the identity to the kernel saves a pass over the image in each direction."""
    if not is_plain(input) or _why_not(layer, input) or not _takes_identity(layer, input):
        return run_convolution(input, layer) + input
    weight, identity = layer.weight, torch.zeros_like(layer.weight)
    identity[(..., *layer.padding)].fill_diagonal_(1)
    joined, function = weight + identity, torch.conv2d if input.dim() == 4 else torch.conv3d
    with recomputing(joined, lambda: weight + identity):  # torch's backward pass, too, reads the weight as it is then
        return run_convolution(input, layer, lambda input: function(input, joined, layer.bias, 1, layer.padding))


def _takes_identity(layer: Any, input: Tensor) -> bool:
    """Whether the kernel's centre maps each voxel to itself, with enough precision to carry the input."""
    weight = layer.weight
    return (
        (layer.transposed, layer.groups, layer.padding_mode) == (False, 1, "zeros")
        and (input.dim(), weight.shape[0]) == (weight.dim(), weight.shape[1])
        and layer.padding == tuple((size - 1) / 2 for size in weight.shape[2:])
        and layer.stride == layer.dilation == (1,) * (weight.dim() - 2)
        and is_plain(weight)
        and weight.dtype == torch.float32
        and not torch.is_autocast_enabled("cpu")
        and torch.backends.mkldnn.conv.fp32_precision in ("none", "ieee")  # type: ignore[attr-defined]
    )
