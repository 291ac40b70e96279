"""Samples a volume by ITK's rules, for TorchIO. Unlike `gather`, it computes in float64, so no label changes.

The volume ends half a voxel beyond its outer voxels, whose values reach that far. Further out is the fill.
"""

from __future__ import annotations

import itertools
from typing import NamedTuple

import torch
from torch import Tensor

from fastcore._ops.memory import readable
from fastcore._ops.select import extension, implementation, select, threads

DTYPES = (torch.float32, torch.float64, torch.uint8, torch.int16, torch.int32, torch.int64)


class Grid(NamedTuple):
    """Output voxel (i, j, k) reads the source at the coordinates `rows[i, j] @ basis[:, k]`."""

    rows: Tensor  # float64, (I, J, 3, terms)
    basis: Tensor  # float64, (terms, K)
    tie: float  # how near to the edge, or to the middle between two nearest voxels, rounding could decide


def warp(source: Tensor, grid: Grid, is_linear: bool, fill: Tensor, dtype: torch.dtype) -> Tensor | None:
    """(C, I, J, K), in float32 or the source's dtype. None if a voxel has a tie, or a result is not finite.

    `fill` is float64, with a value for each channel.
    """
    out = source.new_empty((len(source), *grid.rows.shape[:2], grid.basis.shape[1]), dtype=dtype)
    backend = select("warp", source.device, None if source.dtype in DTYPES else f"{source.dtype} volumes")
    return out if implementation("warp", backend).sample(source, grid, is_linear, fill, out) else None


def cpu_sample(source: Tensor, grid: Grid, is_linear: bool, fill: Tensor, out: Tensor) -> bool:
    rows, basis = grid.rows.contiguous(), grid.basis.contiguous()
    return extension().warp(readable(source), rows, basis, fill, is_linear, grid.tie, out, threads())


def reference_sample(source: Tensor, grid: Grid, is_linear: bool, fill: Tensor, out: Tensor) -> bool:
    coordinates = (grid.rows @ grid.basis).movedim(2, 0)
    last = coordinates.new_tensor(source.shape[1:]).view(3, 1, 1, 1) - 1
    margin = depth = torch.minimum(coordinates, last - coordinates).amin(0) + 0.5
    within = coordinates.nan_to_num().clamp(min=0).minimum(last)
    if is_linear:
        sides = ((within.floor().long(), 1 - within.frac()), ((within + 1).minimum(last).long(), within.frac()))
        values = within.new_zeros(out.shape)
        for (i, a), (j, b), (k, c) in itertools.product(sides, repeat=3):
            values += source[:, i[0], j[1], k[2]] * (a[0] * b[1] * c[2])
    else:
        i, j, k = nearest = within.round().long()
        values, margin = source[:, i, j, k], depth.minimum(0.5 - (within - nearest).abs().amax(0))
    out.copy_(torch.where(depth < 0, fill.to(out.dtype).view(-1, 1, 1, 1), values.to(out.dtype)))
    return bool(((depth < -grid.tie) | (margin > grid.tie)).all() and out.isfinite().all())
