"""Takes torch's convolution in the dispatcher, and runs the convolution layers of a plan."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fastcore._compat.dispatch import call_taking_ops, why_ops_are_not_taken
from fastcore._compat.saved_tensors import recomputing, version
from fastcore._ops.convolution import convolve, convolve_and_pass_on, convolve_normalized, may_pass_on, reference, table
from fastcore._ops.convolution.spec import Geometry
from fastcore._ops.norm import recomputation, unpack_again
from fastcore._ops.norm.spec import Prologue
from fastcore._targets.torch.networks.check import checked, largest
from fastcore._targets.torch.networks.folding import NextNorm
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
    choice = _choose(input, weight, bias, geometry)
    return _run(as_plain_tensor(input), _plain(weight), _plain(bias), geometry, choice) if choice.kernels else None


def _choose(input: Tensor, weight: Tensor, bias: Any, geometry: Geometry) -> table.Choice:
    choice = table.choose(input, weight, bias, geometry)
    if choice.kernels[:1] == (reference,):
        has_gradients = torch.is_grad_enabled() and any(
            t is not None and t.requires_grad for t in (input, weight, bias)
        )
        choice = choice if has_gradients else table.Choice((), "torch's kernel is faster for its output")
    current.call.note("convolution", bool(choice.kernels), choice.text)
    return choice


def _run(input: Tensor, weight: Tensor, bias: Any, geometry: Geometry, choice: table.Choice) -> Tensor:
    laid_out = choice.laid_out(geometry)
    if not current.call.checker:
        return convolve(input, weight, bias, laid_out, choice.kernels)
    return _checked(
        functools.partial(convolve, input, weight, bias, laid_out, choice.kernels), input, weight, bias, geometry
    )


def _run_normalized(input: Tensor, source: Tensor, prologue: Prologue, arguments: Any, choice: table.Choice) -> Tensor:
    weight, bias, geometry = arguments
    everything = input, source, prologue, weight, bias, choice.laid_out(geometry), choice.kernels
    if not current.call.checker:
        return convolve_normalized(*everything)
    normalized = prologue.apply(source.detach().clone()).requires_grad_(input.requires_grad)
    output = _checked(functools.partial(convolve_normalized, *everything), normalized, *arguments)
    if input is not source:
        unpack_again(input)
    return output


def _checked(run: Callable[[], Tensor], input: Tensor, weight: Tensor, bias: Any, geometry: Geometry) -> Tensor:
    def stock(input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return reference.forward(input, weight, bias, geometry)

    return checked(current.call, run, stock, (input, weight, bias), input.dtype, largest(input) * largest(weight))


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


def run_convolution(input: Any, layer: Any, weight: Tensor | None = None, next_norm: NextNorm | None = None) -> Tensor:
    """Run the layer and any norm after it. It may run with another weight, if it pads with zeros and is not transposed.

    If its input is the latest norm's output, it applies that norm as it reads. Or else the backward pass recomputes
    the output, to save memory.
    """
    call = current.call
    (source, prologue), call.deferred_norm = call.deferred_norm or (input, None), None
    arguments = _bare_arguments(layer, source, weight)
    choice = arguments and _choose(source, *arguments)
    kernel = choice and choice.kernels and choice.kernels[0]
    if prologue and not (
        kernel in table.WITH_PROLOGUE and kernel.takes_prologue(source, arguments[0], arguments[2], prologue)
    ):
        if input is source:
            input = prologue.apply(source)
        else:
            input.data = prologue.apply(source)  # which keeps the graph
        source, prologue = input, None
    if next_norm and kernel and (output := next_norm.run_with(kernel, source, arguments, prologue)) is not None:
        return output
    if prologue:
        output = call_taking_ops(False, _run_normalized, input, source, prologue, arguments, choice)
    else:
        output = _run_layer(input, layer, weight, arguments, choice)
    return next_norm.run(output) if next_norm else output


def run_sharing_input(input: Any, layer: Any) -> Tensor:
    """`run_convolution`, for the first layer of a block whose shortcut takes its input from `passed_on`."""
    call = current.call
    arguments = _bare_arguments(layer, input)
    choice = arguments and _choose(input, *arguments)
    is_unseen = call.region and not call.checker
    if not (is_unseen and choice and choice.kernels and may_pass_on(input, arguments[2], choice.kernels)):
        return _run_layer(input, layer, None, arguments, choice)
    output, alias = call_taking_ops(
        False, convolve_and_pass_on, input, *arguments[:2], choice.laid_out(arguments[2]), choice.kernels
    )
    call.passed_input = input, alias
    return output


def _run_layer(input: Any, layer: Any, weight: Tensor | None, arguments: Any, choice: Any) -> Tensor:
    call = current.call
    if choice and choice.kernels:
        run = functools.partial(call_taking_ops, False, _run, input, *arguments, choice)
    elif weight is not None:
        run = functools.partial(call_taking_ops, False, reference.forward, input, *arguments)
    else:
        if reason := not choice and _why_not(layer, input):
            call.note("convolution", False, reason)
        run = functools.partial(call_taking_ops, not (choice or reason), layer.forward, input)
    latest = call.norm_output
    if latest and input is latest[0] and version(input) == latest[1] and (recompute := recomputation(input)):
        with recomputing(input, recompute):
            return run()
    return run()


def _bare_arguments(layer: Any, input: Any, weight: Tensor | None = None) -> Any:
    """The weight, the bias and the geometry, if its `forward` would only hand those to the CPU's dispatcher."""
    if not (is_plain(input) and input.is_cpu) or torch.is_autocast_enabled("cpu") or why_ops_are_not_taken():
        return None
    weight, bias = layer.weight if weight is None else weight, layer.bias
    if not (is_plain(weight) and weight.is_cpu and (bias is None or (is_plain(bias) and bias.is_cpu))):
        return None
    stride, padding, dilation, extra = layer.stride, layer.padding, layer.dilation, layer.output_padding
    is_usual = (
        type(stride) is type(padding) is type(dilation) is type(extra) is tuple
        and len(stride) == len(padding) == len(dilation) == len(extra) == input.dim() - 2
        and type(sum(stride + padding + dilation + extra, layer.groups)) is int
        and layer.padding_mode == "zeros"
    )
    return (
        (weight, bias, Geometry(stride, padding, layer.transposed, extra, dilation, layer.groups)) if is_usual else None
    )


def run_padded(owns_input: bool, input: Any, padding: Any, layer: Any, next_norm: NextNorm | None = None) -> Tensor:
    """`layer(padding(input))`. A depthwise kernel pads as it reads, which saves a copy in each direction.

    torch saves that copy for the backward pass, so the program may change an input that the plan does not own.
    """
    arguments = _bare_arguments(layer, input) if owns_input or not torch.is_grad_enabled() else None
    if arguments and _is_own_padding(padding, arguments[0], arguments[2]):
        (weight, bias, geometry), widths = arguments, padding.padding
        geometry = geometry._replace(padding=widths[-2::-2], end_padding=widths[::-2])
        if (choice := table.choose(input, weight, bias, geometry)).kernels:
            current.call.note("convolution", True, choice.text)
            arguments = weight, bias, geometry
            if next_norm and (output := next_norm.run_with(choice.kernels[0], input, arguments)) is not None:
                return output
            output = call_taking_ops(False, _run, input, *arguments, choice)
            return next_norm.run(output) if next_norm else output
    return run_convolution(padding.forward(input), layer, None, next_norm)


def _is_own_padding(padding: Any, weight: Tensor, geometry: Geometry) -> bool:
    """Whether it adds a few zeros to each axis, for a convolution that adds none."""
    widths = padding.padding
    if geometry.transposed or any(geometry.padding):
        return False
    is_usual = type(widths) is tuple and len(widths) == 2 * (weight.dim() - 2) and type(sum(widths)) is int
    is_zero = type(padding.value) in (int, float) and padding.value == 0
    return is_usual and is_zero and 0 <= min(widths) <= max(widths) < min(weight.shape[2:])


def run_with_shortcut(input: Any, layer: Any) -> Tensor:
    """`layer(input) + input`. Adding the identity to the kernel saves a pass over the image in each direction."""
    if not _bare_arguments(layer, input) or _why_not(layer, input) or not _takes_identity(layer, input):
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
