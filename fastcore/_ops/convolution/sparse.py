"""The gradients of a convolution of stride 1, from the few voxels at which the output's gradient is not zero.

A detector's loss reads a few dozen anchors of a feature map, and so the layers of its heads get such a gradient. One of
zeros alone reaches the layers before one whose weights start at zero.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from fastcore._ops.buffers import new_batch
from fastcore._ops.convolution.spec import Geometry
from fastcore._ops.product import cpu_multiply
from fastcore._ops.transposition import contiguous

LARGEST_SHARE = 0.2  # of the voxels


def backward(
    upstream: Tensor, input: Tensor, weight: Tensor, geometry: Geometry, needed: Sequence[bool]
) -> tuple[Tensor | None, ...] | None:
    """None if there are too many such voxels, or if a zero would meet an infinity and give NaN."""
    is_reached = upstream.any(1)
    sample, *voxel = is_reached.nonzero(as_tuple=True)
    if len(sample) > LARGEST_SHARE * is_reached.numel() or not (input.sum() + weight.sum()).isfinite():
        return None
    of_input = new_batch(input, input.shape, geometry.is_channels_last) if needed[0] else None
    of_weight = torch.empty_like(weight) if needed[1] else None
    if not len(sample):
        return *(each if each is None else each.zero_() for each in (of_input, of_weight)), None
    rows = upstream.movedim(1, -1)[(sample, *voxel)]
    widths = [width for width in reversed(geometry.padding) for _ in range(2)]
    padded = F.pad(contiguous(input.movedim(1, -1)), [0, 0, *widths]).contiguous()
    channels_last = padded.flatten(0, -2)
    steps = [math.prod(padded.shape[axis:-1]) for axis in range(1, padded.dim())]
    corners = (torch.stack([sample, *voxel], 1) * sample.new_tensor(steps)).sum(1)
    of_padded, of_taps = torch.zeros_like(channels_last), []
    by_tap = weight.flatten(2).movedim(2, 0).contiguous()
    for kernel, tap in zip(by_tap, itertools.product(*map(range, weight.shape[2:])), strict=True):
        places = corners + sum(t * d * step for t, d, step in zip(tap, geometry.dilations, steps[1:], strict=True))
        if needed[0]:
            of_padded.index_add_(0, places, cpu_multiply(rows, kernel, None))
        if needed[1]:
            of_taps.append(cpu_multiply(rows.T, channels_last.index_select(0, places), None))
    if of_input is not None:
        of_input.copy_(F.pad(of_padded.view_as(padded).movedim(-1, 1), [-width for width in widths]))
    if of_weight is not None:
        of_weight.copy_(torch.stack(of_taps, 2).view(weight.shape))
    return of_input, of_weight, None
