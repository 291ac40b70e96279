"""Convolutions by Winograd's method, on tiles of up to 4 x 4 x 4 or 5 x 5 outputs. csrc/convolution/ has the maths.

The method spreads a NaN, an infinity or an outlier's rounding over a tile, so torch computes such a result again. The
direct kernel takes the calls that would round badly, which csrc/convolution/winograd_sampling.h describes.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Sequence
from types import ModuleType
from typing import Any

from torch import Tensor

from fastcore._ops.buffers import new_batch
from fastcore._ops.convolution import cpu, reference, sparse, uniform
from fastcore._ops.convolution.spec import (
    BIAS_GRADIENT,
    INPUT_GRADIENT,
    OUTPUT,
    WEIGHT_GRADIENT,
    Geometry,
    Layer,
    along_three_axes,
)
from fastcore._ops.layouts import planar_or_interleaved
from fastcore._ops.memory import dense, readable
from fastcore._ops.norm.spec import Prologue
from fastcore._ops.select import extension, threads

TILES = {1: (1,), 3: (5, 4, 3, 2), 4: (3,), 5: (2,)}  # for each number of taps
LARGEST_DILATION = 32
_LANES = {"avx2": 8, "avx512": 16}

# What a vector at one point costs to transform, in multiplications of a vector: of an image, and of the weights.
_IMAGE_COST, _WEIGHT_COST = 12, 8
_USUAL_GAIN, _WIDE_GAIN, _STRIDED_GAIN = 1.5, 0.85, 0.65
_GAIN_OF_FIVE = 1.2  # what a tile of five must save, since it has twice the error of a tile of four
_WIDE = 64 * 64  # pairs of channels


def why_not(layer: Layer, computed: str) -> str | None:
    """Why this kernel does not take one pass of the layer, or None."""
    kernel, geometry = layer.weight[2:], layer.geometry
    dilation = geometry.dilations
    if computed == BIAS_GRADIENT:
        return "a bias's gradient is a plain sum"
    if layer.isa not in _LANES:
        return "this CPU has no AVX2"
    if not (_is_halving(layer) if max(geometry.stride) > 1 else not geometry.transposed):
        return "it has an unusual stride"
    pads_too_much = any(p > (taps - 1) * d for p, taps, d in zip(geometry.padding, kernel, dilation, strict=True))
    has_tiles = TILES.keys() >= set(kernel) and max(kernel) > 1 and kernel[-2:].count(4) != 1
    if not has_tiles or max(dilation) > LARGEST_DILATION or pads_too_much:
        return "its kernel, dilation or padding is unusual"
    if computed == WEIGHT_GRADIENT and _has_idle_taps(layer):
        return "some taps meet only the padding, and Adam would take their gradient's noise for a signal"
    direct = layer.positions * math.prod(layer.weight) / _LANES[layer.isa]
    return None if _plan(layer, computed)[0] * _least_gain(layer) < direct else "it has too few channels or voxels"


def _has_idle_taps(layer: Layer) -> bool:
    geometry = layer.geometry
    image = geometry.output_shape(layer.input, layer.weight) if geometry.transposed else layer.input
    axes = zip(image[2:], layer.weight[2:], geometry.padding, geometry.dilations, geometry.stride, strict=True)
    return any(size + padding < (taps - 1) * dilation + stride for size, taps, padding, dilation, stride in axes)


def _least_gain(layer: Layer) -> float:
    """Over a direct sum's multiplications. That is far from the CPU's peak on a strided layer, or on a wide one.

    But it saves some on a thin layer, and oneDNN skips the many of five taps that fall on a small image's padding.
    """
    if max(layer.geometry.stride) > 1:
        return _STRIDED_GAIN
    return (
        _WIDE_GAIN
        if math.prod(layer.weight[:2]) >= _WIDE * layer.geometry.groups and max(layer.weight[2:]) == 3
        else _USUAL_GAIN
    )


def _is_halving(layer: Layer) -> bool:
    """Whether it halves the height and the width with three or four taps and a padding of 1, or doubles them."""
    stride, padding = layer.geometry[:2]
    axes = zip(stride, layer.weight[2:], padding, strict=True)
    are_usual = all(axis in ((2, 3, 1), (2, 4, 1), (1, 3, 1), (1, 1, 0)) for axis in axes)
    return (
        are_usual
        and stride[-1] == stride[-2]
        and layer.weight[-1] == layer.weight[-2]
        and max(layer.geometry.dilation) == 1
    )


@functools.lru_cache(maxsize=4096)
def _plan(layer: Layer, computed: str) -> tuple[float, tuple[int, ...]]:
    """The cost of the cheapest tile, and that tile."""
    lanes, dilation = _LANES.get(layer.isa, 4), along_three_axes(layer.geometry.dilations, 1)
    stride, kernel = along_three_axes(layer.geometry.stride, 1), along_three_axes(layer.weight[2:], 1)
    is_flipped = (computed == INPUT_GRADIENT) != layer.geometry.transposed and computed != WEIGHT_GRADIENT
    shapes = layer.input, layer.geometry.output_shape(layer.input, layer.weight)
    shape = shapes[not layer.geometry.transposed] if max(stride) > 1 else shapes[not is_flipped]  # the smaller, if any
    size, groups = along_three_axes(shape[2:], 1), layer.geometry.groups
    outputs, inputs = (layer.weight[0] // groups, layer.weight[1])[:: -1 if is_flipped else 1]
    input_vectors, output_vectors = -(-inputs // lanes), -(-outputs // lanes)

    def cost(tile: tuple[int, ...]) -> float:
        tiles = shape[0] * math.prod(-(-n // (m * d)) * d for n, m, d in zip(size, tile, dilation, strict=True))
        points = math.prod(m + taps + s - 2 for m, taps, s in zip(tile, kernel, stride, strict=True))
        images = tiles * (input_vectors + output_vectors) * _IMAGE_COST
        work = groups * points * (images + inputs * output_vectors * (tiles + _WEIGHT_COST))
        return work * (_GAIN_OF_FIVE if 5 in tile else 1)

    # A strided layer has the smallest, which round well however far the mean is from zero.
    tiles = ((min(taps, 2),) if max(stride) > 1 else TILES[taps] for taps in kernel)
    return min((cost(tile), tile) for tile in itertools.product(*tiles) if _is_offered(tile, kernel))


def _is_offered(tile: tuple[int, ...], kernel: tuple[int, ...]) -> bool:
    """A plane's tile of three or five is compiled only as a square. Five would round too much with a third axis."""
    is_square = tile[1] == tile[2] and kernel[1] == kernel[2]
    return tile == (1, 5, 5) if 5 in tile else is_square or 3 not in tile[1:]


def takes_prologue(input: Tensor, weight: Tensor, geometry: Geometry, prologue: Prologue) -> bool:
    return geometry.groups == 1 and not geometry.transposed


def forward(
    input: Tensor, weight: Tensor, bias: Tensor | None, geometry: Geometry, prologue: Prologue | None = None
) -> Tensor:
    cpp, image, kernel = extension(), planar_or_interleaved(input), _dense_weight(weight)
    layer = Layer(input.shape, weight.shape, geometry, cpp.isa(), (count := threads()) > 1)
    is_dense, is_centred = _sample(image, prologue, geometry)
    if suits := is_dense and (is_centred or any(geometry.padding)) and cpp.looks_learned(kernel):
        output = new_batch(input, geometry.output_shape(input.shape, weight.shape), geometry.is_channels_last)
        tensors = image, kernel, None if bias is None else dense(bias), output
        if cpp.winograd_convolve(
            *tensors, geometry.transposed, not is_centred, prologue, _options(layer, OUTPUT), count
        ):
            return output
    other = reference if suits else _direct(layer, OUTPUT)
    return other.forward(prologue.apply(input) if prologue else input, weight, bias, geometry)


def backward(
    upstream: Tensor,
    input: Tensor,
    weight: Tensor,
    geometry: Geometry,
    needed: Sequence[bool],
    prologue: Prologue | None = None,
) -> tuple[Tensor | None, ...]:
    upstream = planar_or_interleaved(upstream)
    is_dense, is_centred = _sample(upstream, None, geometry)
    if is_dense and is_centred:
        return _backward(upstream, input, weight, geometry, needed, prologue, suits=True)
    arguments = prologue.apply(input) if prologue else input, weight, geometry, needed
    if max(geometry.stride) == geometry.groups == 1:
        if not is_dense and (gradients := sparse.backward(upstream, *arguments)):
            return gradients
        is_learned = is_dense and extension().looks_learned(_dense_weight(weight))
        if is_learned and (split := uniform.split(upstream, *arguments)):
            of_input, of_weight, _ = _backward(planar_or_interleaved(split.rest), *arguments, suits=True)
            return _plus(of_input, split.of_input), _plus(of_weight, split.of_weight), None
    return _backward(upstream, *arguments, suits=False)


def _plus(gradient: Any, share: Tensor | None) -> Tensor | None:
    return share if share is None else gradient.add_(share)


def _backward(
    upstream: Tensor,
    input: Tensor,
    weight: Tensor,
    geometry: Geometry,
    needed: Sequence[bool],
    prologue: Prologue | None = None,
    *,
    suits: bool,
) -> tuple[Tensor | None, ...]:
    """`suits` says whether the output's gradient is fit for Winograd's method."""
    cpp, of_input, of_weight = extension(), None, None
    layer = Layer(input.shape, weight.shape, geometry, cpp.isa(), (count := threads()) > 1)

    def by(kernel: ModuleType, index: int) -> Tensor:
        values = prologue.apply(input) if prologue and index else input
        return kernel.backward(upstream, values, weight, geometry, [i == index for i in range(3)])[index]

    if needed[0] and suits and cpp.looks_learned(kernel := _dense_weight(weight)):
        of_input, options = new_batch(input, input.shape, geometry.is_channels_last), _options(layer, INPUT_GRADIENT)
        if not cpp.winograd_convolve(
            upstream, kernel, None, of_input, not geometry.transposed, False, None, options, count
        ):
            of_input = by(reference, 0)
    elif needed[0]:
        of_input = by(_direct(layer, INPUT_GRADIENT), 0)
    if needed[1]:
        is_dense, is_centred = _sample(image := planar_or_interleaved(input), prologue, geometry)
        if suits and is_dense and (is_centred or any(geometry.padding)):
            of_weight = new_batch(weight, weight.shape, _is_channels_last(weight))  # as autograd keeps it
            of_bias = None if is_centred else cpu.bias_gradient(upstream)
            images = (upstream, image) if geometry.transposed else (image, upstream)
            options = _options(layer, WEIGHT_GRADIENT)
            if not cpp.winograd_weight_gradient(*images, of_weight, of_bias, prologue, options, count):
                of_weight = by(reference, 1)
        else:
            of_weight = by(_direct(layer, WEIGHT_GRADIENT), 1)
    return of_input, of_weight, None


def _is_channels_last(weight: Tensor) -> bool:
    return not weight.is_contiguous() and weight.movedim(1, -1).is_contiguous()


def _dense_weight(weight: Tensor) -> Tensor:
    return readable(weight) if _is_channels_last(weight) else dense(weight)


def _options(layer: Layer, computed: str) -> tuple[object, ...]:
    """The tile, the dilation and the stride."""
    geometry = layer.geometry
    return _plan(layer, computed)[1], along_three_axes(geometry.dilations, 1), along_three_axes(geometry.stride, 1)


def _sample(image: Tensor, prologue: Prologue | None, geometry: Geometry) -> tuple[bool, bool]:
    """Whether it is dense, and whether its mean is small enough for the layer's tiles."""
    is_dense, is_centred = extension().is_dense_and_centred(image, prologue)
    return is_dense, is_centred or max(geometry.stride) > 1


def _direct(layer: Layer, computed: str) -> ModuleType:
    return reference if cpu.why_not(layer, computed) else cpu
