"""Takes torch's convolution in the dispatcher, and runs the convolution layers of a plan."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor

from fastcore._compat.dispatch import call_taking_ops, why_ops_are_not_taken
from fastcore._compat.saved_tensors import recomputing, version
from fastcore._ops.convolution import convolve, convolve_normalized, reference, table
from fastcore._ops.convolution.spec import Geometry
from fastcore._ops.norm import recomputation
from fastcore._targets.torch.networks.check import checked
from fastcore._targets.torch.networks.state import current, is_dense, is_plain, takes
from fastcore._tree import as_plain_tensor

ONLY_ON_THE_CPU = "convolutions are replaced only on the CPU"


def run_op(input: Tensor, weight: Tensor, bias: Any, *options: Any) -> Tensor | None:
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


takes("convolution", "_convolution")(run_op)  # a traced module calls the second, which also has cuDNN's flags


def _plain(parameter: Any) -> Any:
    return parameter if parameter is None or is_plain(parameter) else as_plain_tensor(parameter)


def _why_not(layer: Any, input: Any) -> str | None:
    """What is clear without the trip through the dispatcher, which would slow a small layer."""
    if not is_plain(input):
        return None
    if not input.is_cpu:
        return ONLY_ON_THE_CPU
    channels = layer.in_channels, layer.out_channels
    sizes = input.shape[0] if input.dim() else 1, input.numel() // max(channels[0], 1), layer.weight.numel()
    return table.SMALL if table.is_small(*sizes, layer.groups, *channels) else None


def run_convolution(input: Any, layer: Any, weight: Tensor | None = None) -> Tensor:
    """Run the layer, perhaps with another weight, for which it must pad with zeros and not be transposed.

    If its input is the latest norm's output, it applies that norm as it reads. Or else the backward pass recomputes
    the output, to save memory.
    """
    call, reason = current.call, _why_not(layer, input)
    if call.deferred_norm:
        (source, prologue), call.deferred_norm = call.deferred_norm, None
        output = None if reason else call_taking_ops(False, _run_with_prologue, input, source, prologue, layer)
        if output is not None:
            return output
        if input is source:
            input = prologue.apply(source)
        else:
            input.data = prologue.apply(source)  # which keeps the graph
    if reason:
        call.note("convolution", False, reason)
    if weight is None and (reason or not _is_bare(layer, input)):
        run = functools.partial(call_taking_ops, not reason, layer.forward, input)
    else:
        run = functools.partial(call_taking_ops, False, _run_bare, input, layer, weight)
    latest = call.norm_output
    if latest and input is latest[0] and version(input) == latest[1] and (recompute := recomputation(input)):
        with recomputing(input, recompute):
            return run()
    return run()


def _run_with_prologue(input: Tensor, source: Tensor, prologue: Any, layer: Any) -> Tensor | None:
    if not _is_bare(layer, source):
        return None
    weight, bias = layer.weight, layer.bias
    if not weight.is_cpu or not (bias is None or bias.is_cpu):
        return None
    geometry = Geometry(
        layer.stride, layer.padding, layer.transposed, layer.output_padding, layer.dilation, layer.groups
    )
    kernels, text = table.choose(source, weight, bias, geometry)
    if (
        not kernels
        or kernels[0] not in table.WITH_PROLOGUE
        or not kernels[0].takes_prologue(source, weight, geometry, prologue)
    ):
        return None
    current.call.note("convolution", True, text)
    return convolve_normalized(input, source, prologue, weight, bias, geometry, kernels)


def _is_bare(layer: Any, input: Any) -> bool:
    """Whether its `forward` would only hand plain tensors and its options to the dispatcher."""
    options = layer.stride, layer.padding, layer.dilation, layer.output_padding
    return (
        is_plain(input)
        and {(type(each), type(each) is tuple and len(each)) for each in options} == {(tuple, input.dim() - 2)}
        and type(sum(map(sum, options))) is int
        and layer.padding_mode == "zeros"
        and is_plain(layer.weight)
        and ((bias := layer.bias) is None or is_plain(bias))
        and not torch.is_autocast_enabled("cpu")
        and not why_ops_are_not_taken()
    )


def _run_bare(input: Tensor, layer: Any, weight: Tensor | None) -> Tensor:
    options = layer.stride, layer.padding, layer.dilation, layer.transposed, layer.output_padding, layer.groups
    output = run_op(input, layer.weight if weight is None else weight, layer.bias, *options)
    if output is not None:
        return output
    return layer.forward(input) if weight is None else torch.convolution(input, weight, layer.bias, *options)


def run_with_shortcut(input: Any, layer: Any) -> Tensor:
    """`layer(input) + input`. Adding the identity to the kernel saves a pass over the image in each direction."""
    if not _is_bare(layer, input) or _why_not(layer, input) or not _takes_identity(layer, input):
        return run_convolution(input, layer) + input
    weight, identity = layer.weight, torch.zeros_like(layer.weight)
    identity[(..., *layer.padding)].fill_diagonal_(1)
    joined = weight + identity
    with recomputing(joined, lambda: weight + identity):  # torch's backward pass, too, reads the weight as it is then
        return run_convolution(input, layer, joined)


def _takes_identity(layer: Any, input: Tensor) -> bool:
    """Whether the kernel's centre maps each voxel to itself, with enough precision to carry the input."""
    weight = layer.weight
    return (
        (layer.transposed, layer.groups) == (False, 1)
        and (input.dim(), weight.shape[0]) == (weight.dim(), weight.shape[1])
        and layer.padding == tuple((size - 1) / 2 for size in weight.shape[2:])
        and layer.stride == layer.dilation == (1,) * (weight.dim() - 2)
        and weight.dtype == torch.float32
        and torch.backends.mkldnn.conv.fp32_precision in ("none", "ieee")  # type: ignore[attr-defined]
    )
