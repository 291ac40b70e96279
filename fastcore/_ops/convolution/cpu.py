"""The direct convolution and its gradients in C++, which takes float32 tensors with contiguous samples."""

import functools
import math
from collections.abc import Sequence

from torch import Tensor

from fastcore._ops.buffers import new_empty
from fastcore._ops.convolution import reference
from fastcore._ops.convolution.spec import INPUT_GRADIENT, OUTPUT, Geometry, Layer, along_three_axes
from fastcore._ops.layouts import planar, planar_or_interleaved
from fastcore._ops.memory import dense
from fastcore._ops.select import extension, threads

LARGEST_KERNEL = 7


def why_not(layer: Layer, computed: str) -> str | None:
    """Why this kernel does not take one pass of the layer, or None."""
    input, weight, geometry, isa, has_threads = layer
    taps = max(weight[2:])
    if isa not in ("avx2", "avx512"):
        return "this CPU has no AVX2"
    if max(geometry.dilation) > 1:
        return "it is dilated"
    if geometry.is_channels_last:
        return "it is channels-last, which suits oneDNN as well"
    if reason := why_not_grouped(geometry.groups, min(weight[0], weight[1] * geometry.groups), taps):
        return reason
    pads_too_much = any(padding >= size for padding, size in zip(geometry.padding, weight[2:], strict=True))
    if taps > LARGEST_KERNEL or max(geometry.stride) > 2 or pads_too_much:
        return "its kernel, stride or padding is unusually large"
    # torch then passes over oneDNN for `slow_conv3d`, which copies the input once for each tap.
    torch_unfolds = len(input) == 5 and input[0] == geometry.groups == 1 and taps <= 3 and math.prod(input[:4]) <= 20480
    is_product = max(taps, *geometry.stride) == 1
    if is_product and (min(weight[:2]) >= (128 if isa == "avx512" else 64) or not has_threads or torch_unfolds):
        return "it is a plain matrix product"
    if geometry.transposed or taps == 1 or torch_unfolds:
        return None
    if isa == "avx512" and taps > 3 and weight[0] == 16 <= weight[1]:
        return "oneDNN suits a large kernel with one vector of output channels"
    is_mostly_padding = taps > 3 and min(weight[:2]) >= 32 and max(input[2:]) <= 8
    if computed in (OUTPUT, INPUT_GRADIENT) and is_mostly_padding:
        return "oneDNN skips the many taps that fall on the padding"
    if computed == OUTPUT and isa == "avx2" and math.prod(weight[2:]) == LARGEST_KERNEL**3 and weight[0] >= 16:
        return "oneDNN suits so large a kernel"
    return None


def why_not_grouped(groups: int, fewest_channels: int, taps: int) -> str | None:
    if groups > 1 and (fewest_channels == groups or taps == 1):
        return "it is grouped, and pointwise or with a single channel on one side"
    return None


def forward(input: Tensor, weight: Tensor, bias: Tensor | None, geometry: Geometry) -> Tensor:
    output = new_empty(input, geometry.output_shape(input.shape, weight.shape))
    tensors = planar(input), dense(weight), None if bias is None else dense(bias), output
    extension().convolve(*tensors, *_axes(geometry), geometry.transposed, threads())
    return output


def backward(
    upstream: Tensor, input: Tensor, weight: Tensor, geometry: Geometry, needed: Sequence[bool]
) -> tuple[Tensor | None, ...]:
    upstream, axes = (planar if needed[0] or needed[1] else planar_or_interleaved)(upstream), _axes(geometry)
    of_input = of_weight = None
    if needed[0]:
        of_input = new_empty(input, input.shape)
        extension().convolve(upstream, dense(weight), None, of_input, *axes, not geometry.transposed, threads())
    if needed[1]:
        of_weight = weight.new_empty(weight.shape)
        pair = (upstream, planar(input)) if geometry.transposed else (planar(input), upstream)
        extension().convolution_weight_gradient(*pair, of_weight, *axes, threads())
        if any(geometry.padding) and not math.isfinite(of_weight.sum()):  # the padding's zeros may have met an infinity
            of_weight = reference.backward(upstream, input, weight, geometry, (False, True, False))[1]
    return of_input, of_weight, bias_gradient(upstream) if needed[2] else None


def bias_gradient(upstream: Tensor) -> Tensor:
    """For a gradient that is `planar_or_interleaved`."""
    extension().convolution_bias_gradient(upstream, totals := upstream.new_empty(upstream.shape[1]), threads())
    return totals


@functools.lru_cache(maxsize=256)
def _axes(geometry: Geometry) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The stride and the padding, along three axes."""
    return along_three_axes(geometry.stride, 1), along_three_axes(geometry.padding, 0)
