"""The zoom in C++."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from fastcore._ops.memory import dense
from fastcore._ops.select import extension, threads


def interpolate_axis(volume: Tensor, axis: int, coordinates: Tensor, is_cubic: bool, out: Tensor) -> None:
    source, result = (each.view(math.prod(each.shape[:axis]), each.shape[axis], -1) for each in (_dense(volume), out))
    extension().zoom_axis(source, coordinates, is_cubic, result, threads())


def interpolate_halves(channels: Tensor, grid: Sequence[Tensor]) -> Tensor | None:
    values = channels.new_empty(len(channels), *map(len, grid))
    return values if extension().zoom_halves(_dense(channels), grid, values, threads()) else None


def argmax(channels: Tensor, grid: Sequence[Tensor]) -> Tensor | None:
    labels = channels.new_empty(*map(len, grid), dtype=torch.int16)
    return labels if extension().zoom_halves(_dense(channels), grid, labels, threads()) else None


def vote(labels: Tensor, grid: Sequence[Tensor]) -> Tensor:
    result = labels.new_empty(*map(len, grid))
    extension().zoom_labels(_dense(labels), grid, result, threads())
    return result


def _dense(tensor: Tensor) -> Tensor:
    return dense(tensor)
