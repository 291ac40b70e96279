"""Convolutions of stride 1 by Winograd's method, on tiles of up to 4 x 4 x 4 outputs. csrc/convolution/ has the maths.

The method spreads a NaN, an infinity or an outlier's rounding over a tile, so torch computes such a result again. The
direct kernel takes the calls that would round badly, which csrc/convolution/winograd_sampling.h describes.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Sequence
from types import ModuleType

import torch
from torch import Tensor

from fastcore._ops.buffers import new_empty
from fastcore._ops.convolution import cpu, reference, sparse
from fastcore._ops.convolution.spec import (
    BIAS_GRADIENT,
    INPUT_GRADIENT,
    OUTPUT,
    WEIGHT_GRADIENT,
    Geometry,
    Layer,
    along_three_axes,
)
from fastcore._ops.memory import dense
from fastcore._ops.select import extension, threads

TILES = {1: (1,), 3: (4, 2), 5: (2,)}  # for each number of taps. More than six points would round too much
LARGEST_DILATION = 32
_LANES = {"avx2": 8, "avx512": 16}
_FLOATS = torch.empty(0, dtype=torch.float32, device="cpu")

# What a vector at one point costs to transform, in multiplications of a vector: of an image, and of the weights.
_IMAGE_COST, _WEIGHT_COST = 12, 8
_LEAST_GAIN = 1.5  # over the direct kernel's multiplications


def why_not(layer: Layer, computed: str) -> str | None:
    """Why this kernel does not take one pass of the layer, or None."""
    kernel, geometry = layer.weight[2:], layer.geometry
    dilation = geometry.dilations
    if computed == BIAS_GRADIENT:
        return "a bias's gradient is a plain sum"
    if layer.isa not in _LANES:
        return "this CPU has no AVX2"
    if geometry.transposed or geometry.groups > 1 or max(geometry.stride) > 1:
        return "it is transposed, grouped or strided"
    pads_too_much = any(p > (taps - 1) * d for p, taps, d in zip(geometry.padding, kernel, dilation, strict=True))
    if not TILES.keys() >= set(kernel) or max(kernel) == 1 or max(dilation) > LARGEST_DILATION or pads_too_much:
        return "its kernel, dilation or padding is unusual"
    direct = layer.positions * math.prod(layer.weight) / _LANES[layer.isa]
    return None if _plan(layer, computed)[0] * _LEAST_GAIN < direct else "it has too few channels or voxels"


@functools.lru_cache(maxsize=4096)
def _plan(layer: Layer, computed: str) -> tuple[float, tuple[int, ...]]:
    """The cost of the cheapest tile, and that tile."""
    lanes, dilation = _LANES.get(layer.isa, 4), along_three_axes(layer.geometry.dilations, 1)
    shape = layer.input if computed == INPUT_GRADIENT else layer.geometry.output_shape(layer.input, layer.weight)
    size, kernel = along_three_axes(shape[2:], 1), along_three_axes(layer.weight[2:], 1)
    outputs, inputs = layer.weight[1::-1] if computed == INPUT_GRADIENT else layer.weight[:2]
    input_vectors, output_vectors = -(-inputs // lanes), -(-outputs // lanes)

    def cost(tile: tuple[int, ...]) -> float:
        tiles = shape[0] * math.prod(-(-n // (m * d)) * d for n, m, d in zip(size, tile, dilation, strict=True))
        points = math.prod(m + taps - 1 for m, taps in zip(tile, kernel, strict=True))
        images = tiles * (input_vectors + output_vectors) * _IMAGE_COST
        return points * (images + inputs * output_vectors * (tiles + _WEIGHT_COST))

    return min((cost(tile), tile) for tile in itertools.product(*(TILES[taps] for taps in kernel)))


def forward(input: Tensor, weight: Tensor, bias: Tensor | None, geometry: Geometry) -> Tensor:
    cpp, image, kernel = extension(), dense(input), dense(weight)
    layer = Layer(input.shape, weight.shape, geometry, cpp.isa(), (count := threads()) > 1)
    is_dense, is_centred = cpp.is_dense_and_centred(image)
    if not (is_dense and (is_centred or any(geometry.padding)) and cpp.looks_learned(kernel)):
        return _direct(layer, OUTPUT).forward(input, weight, bias, geometry)
    output = new_empty(input, geometry.output_shape(input.shape, weight.shape))
    tensors = image, kernel, None if bias is None else dense(bias), output
    is_sound = cpp.winograd_convolve(*tensors, False, not is_centred, *_options(layer, OUTPUT), count)
    return output if is_sound else reference.forward(input, weight, bias, geometry)


def backward(
    upstream: Tensor, input: Tensor, weight: Tensor, geometry: Geometry, needed: Sequence[bool]
) -> tuple[Tensor | None, ...]:
    cpp, upstream, of_input, of_weight = extension(), dense(upstream), None, None
    layer = Layer(input.shape, weight.shape, geometry, cpp.isa(), (count := threads()) > 1)
    is_dense, is_centred = cpp.is_dense_and_centred(upstream)
    if not is_dense and (gradients := sparse.backward(upstream, input, weight, geometry, needed)):
        return gradients
    suits = is_dense and is_centred

    def by(kernel: ModuleType, index: int) -> Tensor:
        return kernel.backward(upstream, input, weight, geometry, [i == index for i in range(3)])[index]

    if needed[0] and suits and cpp.looks_learned(kernel := dense(weight)):
        of_input, options = new_empty(input, input.shape), _options(layer, INPUT_GRADIENT)
        if not cpp.winograd_convolve(upstream, kernel, None, of_input, True, False, *options, count):
            of_input = by(reference, 0)
    elif needed[0]:
        of_input = by(_direct(layer, INPUT_GRADIENT), 0)
    if needed[1]:
        is_dense, is_centred = cpp.is_dense_and_centred(image := dense(input))
        if suits and is_dense and (is_centred or any(geometry.padding)):
            of_weight, of_bias = new_empty(weight, weight.shape), None if is_centred else cpu.bias_gradient(upstream)
            options = _options(layer, WEIGHT_GRADIENT)
            if not cpp.winograd_weight_gradient(image, upstream, of_weight, of_bias, *options, count):
                of_weight = by(reference, 1)
        else:
            of_weight = by(_direct(layer, WEIGHT_GRADIENT), 1)
    return of_input, of_weight, None


def _options(layer: Layer, computed: str) -> tuple[object, ...]:
    """The tile, the dilation, and a function that allocates the workspace."""
    return _plan(layer, computed)[1], along_three_axes(layer.geometry.dilations, 1), _workspace


def _workspace(floats: int) -> Tensor:
    return new_empty(_FLOATS, (floats,))


def _direct(layer: Layer, computed: str) -> ModuleType:
    return reference if cpu.why_not(layer, computed) else cpu
