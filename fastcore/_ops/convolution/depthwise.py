"""Convolutions in which each channel has a kernel of its own, plain and transposed, and their gradients in C++."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from fastcore._ops.axes import why_not_images, windows
from fastcore._ops.buffers import new_batch
from fastcore._ops.convolution import cpu, reference
from fastcore._ops.convolution.spec import INPUT_GRADIENT, OUTPUT, Geometry, Layer, along_three_axes
from fastcore._ops.layouts import planar_or_interleaved
from fastcore._ops.memory import dense
from fastcore._ops.norm.reference import apply_folded
from fastcore._ops.norm.spec import FoldedNorm
from fastcore._ops.select import extension, threads

LARGEST_KERNEL = 7
TORCH_COST = 8  # of one of its multiplications here, in those of an ungrouped layer. So smaller layers are worth taking


def is_depthwise(layer: Layer) -> bool:
    return layer.geometry.groups > 1 and layer.weight[:2] == (layer.geometry.groups, 1)


def why_not(layer: Layer, computed: str) -> str | None:
    """Why this kernel does not take one pass of the layer, or None."""
    input, weight, geometry = layer[:3]
    if not is_depthwise(layer):
        return "it is not depthwise"
    pads_too_much = any(padding >= size for padding, size in zip(geometry.padding, weight[2:], strict=True))
    if max(weight[2:]) > LARGEST_KERNEL or max(geometry.stride) > 2 or max(geometry.dilation) > 1 or pads_too_much:
        return "it is depthwise and dilated, or its kernel, stride or padding is unusually large"
    is_slow_in_torch = computed != OUTPUT and (len(input) == 5 or (computed != INPUT_GRADIENT and max(weight[2:]) > 3))
    if geometry.is_channels_last and not is_slow_in_torch:
        return "it is channels-last, which suits oneDNN as well"
    reason = why_not_images(input, geometry.output_shape(input, weight))
    return reason and f"it is grouped by channel, but {reason}"


def forward(
    input: Tensor, weight: Tensor, bias: Tensor | None, geometry: Geometry, norm: FoldedNorm | None = None
) -> Tensor:
    bias = None if bias is None else dense(bias)
    shape = geometry.output_shape(input.shape, weight.shape)
    if (output := _convolve(input, weight, bias, shape, geometry, geometry.transposed, norm)) is not None:
        return output
    output = reference.forward(input, weight, bias, geometry)
    return apply_folded(output, norm) if norm else output


def backward(
    upstream: Tensor, input: Tensor, weight: Tensor, geometry: Geometry, needed: Sequence[bool]
) -> tuple[Tensor | None, ...]:
    upstream = planar_or_interleaved(upstream)
    of_input = of_weight = None
    if needed[0]:
        of_input = _convolve(upstream, weight, None, input.shape, geometry, not geometry.transposed)
        if of_input is None:
            return reference.backward(upstream, input, weight, geometry, needed)
    if needed[1]:
        of_weight = weight.new_empty(weight.shape)
        input = planar_or_interleaved(input)
        large, small = (upstream, input) if geometry.transposed else (input, upstream)
        axes = _axes(large.shape[2:], small.shape[2:], weight.shape[2:], geometry, False)
        if not extension().depthwise_weight_gradient(large, small, of_weight, *axes, threads()):
            of_weight = reference.backward(upstream, input, weight, geometry, (False, True, False))[1]
    return of_input, of_weight, cpu.bias_gradient(upstream) if needed[2] else None


def _convolve(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    shape: Sequence[int],
    geometry: Geometry,
    transposed: bool,
    norm: FoldedNorm | None = None,
) -> Tensor | None:
    """None if a weight is not finite."""
    output = new_batch(input, shape, geometry.is_channels_last)
    axes = _axes(input.shape[2:], shape[2:], weight.shape[2:], geometry, transposed)
    tensors = planar_or_interleaved(input), dense(weight), bias, output
    return output if extension().depthwise_convolve(*tensors, *axes, transposed, norm, threads()) else None


@functools.lru_cache(maxsize=1024)
def _axes(
    input: tuple[int, ...], output: tuple[int, ...], kernel: tuple[int, ...], geometry: Geometry, transposed: bool
) -> tuple[Any, ...]:
    """The depth and the height, and then the stride and the padding along a row."""
    sizes = (output, input) if transposed else (input, output)
    options = [along_three_axes(each, 1) for each in (*sizes, kernel, geometry.stride)]
    depth, height, width = zip(*options, along_three_axes(geometry.padding, 0), strict=True)
    axes = windows(*depth), windows(*height)
    return *((axis.transposed if transposed else axis).compiled for axis in axes), *width[3:]
