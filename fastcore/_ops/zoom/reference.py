"""The definition of the zoom, in float64."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor

_MARGIN = 16  # repeated voxels at each end. A spline's dependence on what lies beyond them is below rounding


def interpolate_axis(volume: Tensor, axis: int, coordinates: Tensor, is_cubic: bool, out: Tensor) -> None:
    size = volume.shape[axis]
    knots = torch.arange(-_MARGIN, size + _MARGIN, device=volume.device)

    def basis(places: Tensor) -> Tensor:
        distance = (places.to(volume.device, torch.float64)[:, None] - knots).abs()
        near, far = (1 - distance).relu(), (2 - distance).relu()
        return (far**3 - 4 * near**3) / 6 if is_cubic else near

    at_knots = basis(knots)
    at_knots += torch.diag(1 - at_knots.sum(1))  # the coefficients stay level beyond the ends
    weights = basis(coordinates) @ torch.linalg.inv(at_knots)
    padded = volume.double().index_select(axis, knots.clamp(0, size - 1))
    out.copy_((padded.movedim(axis, -1) @ weights.T).movedim(-1, axis))


def interpolate_halves(channels: Tensor, grid: Sequence[Tensor]) -> Tensor | None:
    if not channels.isfinite().all():
        return None
    values = _linear(channels, grid)
    # torch casts through float32, which would round twice.
    step = (torch.frexp(values).exponent.clamp(min=-13) - 11).double().exp2()
    return ((values / step).round() * step).half()


def argmax(channels: Tensor, grid: Sequence[Tensor]) -> Tensor | None:
    values = interpolate_halves(channels, grid)
    return None if values is None else values.argmax(0).short()


def vote(labels: Tensor, grid: Sequence[Tensor]) -> Tensor:
    present, ranks = labels.unique(return_inverse=True)
    scores = _linear(labels == present.view(-1, 1, 1, 1), grid)
    nearest = _voxels(ranks[None], [(coordinates + 0.5).floor() for coordinates in grid])
    return present[torch.where(scores.gather(0, nearest) == scores.amax(0), nearest, scores.argmax(0))[0]]


def _linear(channels: Tensor, grid: Sequence[Tensor]) -> Tensor:
    """The products and sums come in scipy's order, which decides ties."""
    taps = []
    for coordinates in grid:
        low = coordinates.floor().to(channels.device)
        weight = 1 - (coordinates.to(channels.device) - low)
        taps.append([(low, weight), (low + 1, 1 - weight)])
    total = channels.new_zeros(len(channels), *map(len, grid), dtype=torch.float64)
    for corner in itertools.product(*taps):
        places, (x, y, z) = zip(*corner, strict=True)
        total += _voxels(channels, places) * x[:, None, None] * y[:, None] * z
    return total


def _voxels(channels: Tensor, places: Sequence[Tensor]) -> Tensor:
    for axis, each in enumerate(places, 1):
        channels = channels.index_select(axis, each.to(channels.device, torch.long).clamp(0, channels.shape[axis] - 1))
    return channels
