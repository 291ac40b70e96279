"""The gradients of a convolution of stride 1, for an output's gradient that is one number in each channel of a sample.

They need no convolution, only the sums of the voxels that each tap meets. So a gradient that is far from zero, on which
Winograd's method would round badly, is split into such a level and the rest.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fastcore._ops.convolution.spec import Geometry
from fastcore._ops.layouts import planar
from fastcore._ops.product import cpu_multiply

_SAMPLED, _SCATTER = 15, 2654435761  # voxels of each channel, and a prime whose multiples spread over any image


class Split(NamedTuple):
    rest: Tensor  # of the output's gradient
    of_input: Tensor | None  # the levels' share of each gradient
    of_weight: Tensor | None


def split(upstream: Tensor, input: Tensor, weight: Tensor, geometry: Geometry, needed: Sequence[bool]) -> Split | None:
    """None if a value is not finite, since the sums would spread it."""
    (samples, outputs, *grid), (inputs, *kernel) = upstream.shape, weight.shape[1:]
    voxels = upstream.flatten(2)
    # A mean would carry an outlier's rounding to every voxel.
    levels = voxels[..., torch.arange(_SAMPLED, device="cpu") * _SCATTER % voxels.shape[2]].median(2).values
    axes = zip(input.shape[2:], grid, kernel, geometry.padding, geometry.dilations, strict=True)
    reaches = [_reach(*axis) for axis in axes]
    of_input = of_weight = None
    if needed[0]:
        by_tap = cpu_multiply(levels, weight.flatten(1), None).view(samples, inputs, *kernel)
        if not math.isfinite(by_tap.sum()):
            return None
        of_input = _along_each_axis(by_tap, reaches)
    if needed[1]:
        sums = _along_each_axis(planar(input), [reach.T for reach in reaches], is_shrinking=True)
        of_weight = cpu_multiply(levels.T, sums.flatten(1), None).view(weight.shape)
        if not math.isfinite(of_weight.sum()):
            return None
    return Split(upstream - levels.view(samples, outputs, *[1] * len(grid)), of_input, of_weight)


def _reach(inputs: int, outputs: int, taps: int, padding: int, dilation: int) -> Tensor:
    """Along one axis: for each tap and each input, one if some output joins them, or else zero."""
    output = torch.arange(inputs, device="cpu") + padding - dilation * torch.arange(taps, device="cpu")[:, None]
    return ((output >= 0) & (output < outputs)).float()


def _along_each_axis(images: Tensor, matrices: list[Tensor], is_shrinking: bool = False) -> Tensor:
    """Multiplies each spatial axis by its matrix. The last needs no copy, so it goes when the images are largest."""
    for axis, matrix in sorted(enumerate(matrices, 2), key=lambda each: each[0], reverse=is_shrinking):
        lines = images.movedim(axis, -1)
        images = cpu_multiply(lines.flatten(0, -2), matrix, None).unflatten(0, lines.shape[:-1]).movedim(-1, axis)
    return images
