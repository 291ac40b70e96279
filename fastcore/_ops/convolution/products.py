"""Convolutions as matrix products: pointwise layers, patch embeddings, and the transposed layers that undo those.

A layer joins an *image* to the *grid* of its windows' positions. The image is a plain layer's input, and a transposed
layer's output. Either way the weight is (the grid's channel, the image's channel, taps...).
"""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from fastcore._ops.buffers import new_empty
from fastcore._ops.convolution import cpu
from fastcore._ops.convolution.spec import WEIGHT_GRADIENT, Geometry, Layer
from fastcore._ops.layouts import planar_or_interleaved
from fastcore._ops.memory import dense
from fastcore._ops.norm.spec import FoldedNorm, Prologue
from fastcore._ops.product import Axis
from fastcore._ops.select import extension, threads

POINTWISE_CHANNELS = 16  # the fewest on either side. With fewer, the direct kernel is better, as it packs nothing
PATCH_CHANNELS = 16  # the fewest of the grid, for patches that are too large for the direct kernel
SMALL_PATCH_CHANNELS = 64  # the fewest on either side, for patches that it takes

Sizes = tuple[int, ...]
Axes = tuple[list[Axis], ...]  # of the rows, the columns and the terms


def why_not(layer: Layer, computed: str) -> str | None:
    """Why this kernel does not take one pass of the layer, or None."""
    geometry, channels, kernel = layer.geometry, layer.weight[:2], layer.weight[2:]
    if layer.isa not in ("avx2", "avx512"):
        return "this CPU has no AVX2"
    if geometry.groups > 1 or max(geometry.dilation) > 1:
        return "it is grouped or dilated"
    if geometry.is_channels_last and computed != WEIGHT_GRADIENT:
        return "it is channels-last, which suits oneDNN as well"
    if any(geometry.padding) or (max(kernel) > 1 and kernel != geometry.stride):
        return "its windows are padded, or do not tile the image"
    if max(kernel) > 2:
        is_suited = channels[0] >= PATCH_CHANNELS
    else:
        is_suited = min(channels) >= (POINTWISE_CHANNELS if max(kernel) == 1 else SMALL_PATCH_CHANNELS)
    return None if is_suited else "it is no large matrix product"


def takes_prologue(input: Tensor, weight: Tensor, geometry: Geometry, prologue: Prologue) -> bool:
    return not geometry.transposed and weight.shape[2:].numel() == prologue.coefficients.shape[0] == 1


def takes_addend(geometry: Geometry) -> bool:
    return not geometry.transposed and max(geometry.stride) == 1


def forward(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    geometry: Geometry,
    prologue: Prologue | None = None,
    norm: FoldedNorm | None = None,
) -> Tensor:
    """A transposed layer takes neither norm."""
    output = new_empty(input, geometry.output_shape(input.shape, weight.shape))
    tensors = planar_or_interleaved(input), dense(weight), bias if bias is None else dense(bias), output
    if geometry.transposed:
        _to_image(*tensors, geometry)
    else:
        _to_grid(*tensors, geometry, prologue, norm)
    return output


def backward(
    upstream: Tensor,
    input: Tensor,
    weight: Tensor,
    geometry: Geometry,
    needed: Sequence[bool],
    prologue: Prologue | None = None,
    addend: Tensor | None = None,
) -> tuple[Tensor | None, ...]:
    """For a layer that `takes_addend`, that is a contiguous tensor to add to the input's gradient."""
    upstream, of_input, of_weight = planar_or_interleaved(upstream), None, None
    if needed[0]:
        of_input = new_empty(input, input.shape)
        if geometry.transposed:
            _to_grid(upstream, dense(weight), None, of_input, geometry)
        else:
            _to_image(upstream, dense(weight), None, of_input, geometry, addend)
    if needed[1]:
        input, of_weight = planar_or_interleaved(input), new_empty(weight, weight.shape)
        grid, image = (input, upstream) if geometry.transposed else (upstream, input)
        axes = _axes(image.stride(), grid.shape, grid.stride(), weight.shape, geometry.stride)[1]
        extension().multiply(grid, image, of_weight, None, axes, threads(), prologue, False)
    return of_input, of_weight, cpu.bias_gradient(upstream) if needed[2] else None


def _to_grid(
    image: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    grid: Tensor,
    geometry: Geometry,
    prologue: Any = None,
    norm: Any = None,
) -> None:
    axes = _axes(image.stride(), grid.shape, grid.stride(), weight.shape, geometry.stride)[0]
    extension().multiply(weight, image, grid, bias, axes, threads(), prologue, True, norm)


def _to_image(
    grid: Tensor, weight: Tensor, bias: Tensor | None, image: Tensor, geometry: Geometry, addend: Any = None
) -> None:
    if grid.shape[2:].numel() * weight.shape[2:].numel() < image.shape[2:].numel():  # some voxels lie in no window
        image.flatten(2)[:] = 0 if bias is None else bias[:, None]
    axes = _axes(image.stride(), grid.shape, grid.stride(), weight.shape, geometry.stride)[2]
    extension().multiply(weight, grid, image, bias, axes, threads(), addend=addend)


@functools.lru_cache(maxsize=4096)
def _axes(in_image: Sizes, grid: Sizes, in_grid: Sizes, weight: Sizes, stride: Sizes) -> tuple[Axes, ...]:
    """The products that give the grid, the weight's gradient and the image. `in_` stands for a tensor's strides."""
    in_weight = [math.prod(weight[i + 1 :]) for i in range(len(weight))]
    steps = [step * s for step, s in zip(in_image[2:], stride, strict=True)]
    # For each of the three indices, its axes' sizes, and their strides in each tensor.
    channel = {"size": grid[1:2], "grid": in_grid[1:2], "weight": in_weight[:1], "grid's bias": [1]}
    tap = {"size": weight[1:], "image": in_image[1:], "weight": in_weight[1:], "image's bias": [1, 0, 0, 0]}
    position = {"size": (grid[0], *grid[2:]), "image": (in_image[0], *steps), "grid": (in_grid[0], *in_grid[2:])}

    def product(indices: Sequence[Mapping[str, Sequence[int]]], *operands: str) -> Axes:
        columns = ([index.get(name, [0] * 4) for name in ("size", *operands)] for index in indices)
        return tuple(_merged([Axis(*each) for each in zip(*index, strict=False)]) for index in columns)

    return (
        product((channel, position, tap), "weight", "image", "grid", "grid's bias"),
        product((channel, tap, position), "grid", "image", "weight"),
        product((tap, position, channel), "weight", "grid", "image", "image's bias"),
    )


def _merged(axes: list[Axis]) -> list[Axis]:
    """The same index with as few axes as can be, which makes its offsets quicker to list."""
    merged = axes[:1]
    for axis in (axis for axis in axes[1:] if axis.size > 1):
        if merged[-1].size == 1 or merged[-1][1:] == tuple(axis.size * step for step in axis[1:]):
            merged[-1] = Axis(merged[-1].size * axis.size, *axis[1:])
        else:
            merged.append(axis)
    return merged
