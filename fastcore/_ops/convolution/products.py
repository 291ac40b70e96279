"""Convolutions as matrix products: pointwise layers, patch embeddings, and strided layers with many channels.

A layer joins an *image* to the *grid* of its windows' positions. The image is a plain layer's input, and a transposed
layer's output. Either way the weight is (the grid's channel, the image's channel, taps...).
"""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping, Sequence

import torch.nn.functional as F
from torch import Tensor

from fastcore._ops.buffers import new_empty
from fastcore._ops.convolution import cpu, reference
from fastcore._ops.convolution.spec import Geometry, Layer, along_three_axes, as_volumes
from fastcore._ops.memory import dense
from fastcore._ops.product import Axis
from fastcore._ops.select import extension, threads

POINTWISE_CHANNELS = 32  # the fewest on either side. With fewer, the direct kernel is better, as it packs nothing
PATCH_CHANNELS = 16  # the fewest of the grid, for patches that are too large for the direct kernel
STRIDED_CHANNELS = 64  # the fewest on either side
STRIDED_POSITIONS = 4096  # the most. Overlapping windows are stored before they are added up

Axes = tuple[list[Axis], ...]  # of the rows, the columns and the terms


def why_not(layer: Layer, computed: str) -> str | None:
    """Why this kernel does not take one pass of the layer, or None."""
    geometry, channels, kernel = layer.geometry, layer.weight[:2], layer.weight[2:]
    if layer.isa not in ("avx2", "avx512"):
        return "this CPU has no AVX2"
    if geometry.groups > 1 or max(geometry.dilation) > 1:
        return "it is grouped or dilated"
    if max(kernel) == 1 and not any(geometry.padding):
        is_suited = min(channels) >= POINTWISE_CHANNELS
    elif kernel == geometry.stride and not any(geometry.padding) and max(kernel) > 2:
        is_suited = channels[0] >= PATCH_CHANNELS
    else:
        is_small = layer.positions <= STRIDED_POSITIONS and max(kernel) <= 2 * max(geometry.stride)
        is_suited = is_small and max(geometry.stride) > 1 and min(channels) >= STRIDED_CHANNELS
    return None if is_suited else "it is no large matrix product"


def forward(input: Tensor, weight: Tensor, bias: Tensor | None, geometry: Geometry) -> Tensor:
    output = new_empty(input, geometry.output_shape(input.shape, weight.shape))
    tensors = as_volumes(input), as_volumes(weight), bias if bias is None else dense(bias)
    is_right = (_to_image if geometry.transposed else _to_grid)(*tensors, as_volumes(output), geometry)
    return output if is_right else reference.forward(input, weight, bias, geometry)


def backward(
    upstream: Tensor, input: Tensor, weight: Tensor, geometry: Geometry, needed: Sequence[bool]
) -> tuple[Tensor | None, ...]:
    volumes, of_input, of_weight, is_right = as_volumes(upstream), None, None, True
    if needed[0]:
        of_input, reverse = new_empty(input, input.shape), _to_grid if geometry.transposed else _to_image
        is_right = reverse(volumes, as_volumes(weight), None, as_volumes(of_input), geometry)
    if needed[1]:
        of_weight = new_empty(weight, weight.shape)
        pair = (as_volumes(input), volumes) if geometry.transposed else (volumes, as_volumes(input))
        is_right &= _to_weight(*pair, as_volumes(of_weight), geometry)
    if not is_right:
        return reference.backward(upstream, input, weight, geometry, needed)
    return of_input, of_weight, cpu.bias_gradient(volumes) if needed[2] else None


# Each of these returns whether its result stands. The padding's zeros may have met an infinity that torch's do not.
def _to_grid(image: Tensor, weight: Tensor, bias: Tensor | None, grid: Tensor, geometry: Geometry) -> bool:
    image = _padded(image, geometry)
    axes = _axes(image.shape, grid.shape, weight.shape, geometry.stride)[0]
    return extension().multiply(weight, image, grid, bias, axes, threads()) or not any(geometry.padding)


def _to_weight(grid: Tensor, image: Tensor, weight: Tensor, geometry: Geometry) -> bool:
    image = _padded(image, geometry)
    axes = _axes(image.shape, grid.shape, weight.shape, geometry.stride)[1]
    return extension().multiply(grid, image, weight, None, axes, threads()) or not any(geometry.padding)


def _to_image(grid: Tensor, weight: Tensor, bias: Tensor | None, image: Tensor, geometry: Geometry) -> bool:
    kernel, size, stride = weight.shape[2:], grid.shape[2:], along_three_axes(geometry.stride, 1)
    in_image, in_windows = _axes(image.shape, grid.shape, weight.shape, geometry.stride)[2:]
    covered = tuple(n * taps for n, taps in zip(size, kernel, strict=True))
    if kernel == stride and not any(geometry.padding) and covered == image.shape[2:]:
        extension().multiply(weight, grid, image, bias, in_image, threads())
    else:
        windows, padding = new_empty(grid, (*image.shape[:2], *kernel, *size)), along_three_axes(geometry.padding, 0)
        extension().multiply(weight, grid, windows, None, in_windows, threads())
        extension().fold_windows(windows, bias, image, kernel, size, stride, padding, threads())
    return True


def _padded(image: Tensor, geometry: Geometry) -> Tensor:
    widths = [width for width in reversed(geometry.padding) for _ in range(2)]
    return as_volumes(F.pad(image, widths)) if any(widths) else image


@functools.lru_cache(maxsize=4096)
def _axes(
    image: tuple[int, ...], grid: tuple[int, ...], weight: tuple[int, ...], stride: tuple[int, ...]
) -> tuple[Axes, ...]:
    """The products that give the grid, the weight's gradient, the image if its windows tile it, and those windows."""
    in_image, in_grid, in_weight = ([math.prod(shape[i + 1 :]) for i in range(5)] for shape in (image, grid, weight))
    steps = [step * s for step, s in zip(in_image[2:], along_three_axes(stride, 1), strict=True)]
    # For each of the three indices, its axes' sizes, and their strides in each tensor.
    channel = {"size": grid[1:2], "grid": in_grid[1:2], "weight": in_weight[:1], "grid's bias": [1]}
    tap = {"size": weight[1:], "image": in_image[1:], "weight": in_weight[1:], "image's bias": [1, 0, 0, 0]}
    position = {"size": (grid[0], *grid[2:]), "image": (in_image[0], *steps), "grid": (in_grid[0], *in_grid[2:])}
    tap["windows"] = [step * in_grid[1] for step in in_weight[1:]]
    position["windows"] = (in_weight[0] * in_grid[1], *in_grid[2:])

    def product(indices: Sequence[Mapping[str, Sequence[int]]], *operands: str) -> Axes:
        columns = ([index.get(name, [0] * 4) for name in ("size", *operands)] for index in indices)
        return tuple(_merged([Axis(*each) for each in zip(*index, strict=False)]) for index in columns)

    return (
        product((channel, position, tap), "weight", "image", "grid", "grid's bias"),
        product((channel, tap, position), "grid", "image", "weight"),
        product((tap, position, channel), "weight", "grid", "image", "image's bias"),
        product((tap, position, channel), "weight", "grid", "windows"),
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
