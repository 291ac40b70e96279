"""Resamples volumes as `scipy.ndimage.zoom` does with `mode="nearest"` and `grid_mode=True`, for nnU-Net.

A *grid* has a float64 CPU tensor for each of the three axes: the source's coordinate of each output voxel, ascending.
A slice of it gives a part of the output. Unlike `gather`, this op rounds as float64 does, so no label changes.
"""

from __future__ import annotations

from collections.abc import Container, Sequence
from typing import Any

import torch
from torch import Tensor

from fastcore._ops.select import implementation, select


def make_grid(shape: Sequence[int], new_shape: Sequence[int], nearest_axes: Container[int] = ()) -> list[Tensor]:
    """The grid that keeps the field of view. Along `nearest_axes` it reads only the nearest voxel."""
    grid = []
    for axis, (size, count) in enumerate(zip(shape, new_shape, strict=True)):
        coordinates = (torch.arange(count, dtype=torch.float64, device="cpu") + 0.5) * (size / count) - 0.5
        grid.append((coordinates + 0.5).floor() if axis in nearest_axes else coordinates)
    return grid


def interpolate(volume: Tensor, grid: Sequence[Tensor], cubic_axes: Container[int], out: Tensor) -> None:
    """Fill `out` from a finite float32 or float64 volume, by a cubic B-spline along some axes and linearly otherwise.

    `out` is contiguous. An axis that keeps its size is not resampled.
    """
    backend = _backend(volume)
    axes = [axis for axis in range(3) if len(grid[axis]) != volume.shape[axis]]
    axes.sort(key=lambda axis: len(grid[axis]) / volume.shape[axis])  # which keeps the volumes in between small
    for axis in axes:
        shape = [*volume.shape[:axis], len(grid[axis]), *volume.shape[axis + 1 :]]
        result = out if axis == axes[-1] else volume.new_empty(shape, dtype=torch.float64)
        backend.interpolate_axis(volume, axis, grid[axis], axis in cubic_axes, result)
        volume = result
    if not axes:
        out.copy_(volume)


def interpolate_halves(channels: Tensor, grid: Sequence[Tensor]) -> Tensor | None:
    """Float16 (channel, x, y, z), interpolated linearly and rounded once. None if it is not finite."""
    return _backend(channels).interpolate_halves(channels, grid)


def argmax(channels: Tensor, grid: Sequence[Tensor]) -> Tensor | None:
    """The first largest channel of `interpolate_halves`, as int16. The cpp backend never holds those values."""
    return _backend(channels).argmax(channels, grid)


def vote(labels: Tensor, grid: Sequence[Tensor]) -> Tensor:
    """Each voxel's label with the most linear weight. Of tied ones, the nearest voxel's wins, or else the lowest.

    The labels are (x, y, z), in an integer dtype of up to 32 bits.
    """
    return _backend(labels).vote(labels, grid)


def _backend(tensor: Tensor) -> Any:
    return implementation("zoom", select("zoom", tensor.device))
