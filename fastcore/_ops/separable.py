"""Filters and maxima that act on each axis alone, for images of as few channels as a loss has.

The kernels fill their vectors with channels, so here each plane of a volume counts as one.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import TypeVar

from torch import Tensor

from fastcore._ops import pooling
from fastcore._ops.axes import Axis

Option = TypeVar("Option")


def filtered(images: Tensor, taps: Sequence[tuple[float, ...]]) -> Tensor:
    """Correlates each channel with these taps along each spatial axis, without padding."""

    def in_planes(planes: Tensor, *both: tuple[float, ...]) -> Tensor:
        return pooling.resample(planes, list(map(_filter_axis, planes.shape[2:], both)))

    return _by_planes(in_planes, images, taps, (1.0,))


def dilated(images: Tensor, window: Sequence[int]) -> Tensor:
    """The maximum over a centred window of odd sizes. Its gradient goes to the voxel that torch's pooling chooses."""

    def in_planes(planes: Tensor, height: int, width: int) -> Tensor:
        options = pooling.Window((height, width), (1, 1), (height // 2, width // 2), (1, 1), False)
        return pooling.max_pool(planes, options, False)[0]

    return _by_planes(in_planes, images, window, 1)


@functools.lru_cache(maxsize=128)
def _filter_axis(size: int, taps: tuple[float, ...]) -> Axis:
    outputs = size - len(taps) + 1
    return Axis(size, outputs, ((i, i + shift, tap) for i in range(outputs) for shift, tap in enumerate(taps)))


def _by_planes(run: Callable[..., Tensor], images: Tensor, options: Sequence[Option], neutral: Option) -> Tensor:
    """`run` takes a batch of 2-D images, and the options of their two axes. The depth comes last."""

    def along_last_two(tensor: Tensor, *both: Option) -> Tensor:
        if both == (neutral, neutral):
            return tensor
        result = run(tensor.reshape(1, -1, *tensor.shape[-2:]), *both)
        return result.view(*tensor.shape[:-2], *result.shape[-2:])

    images = along_last_two(images, *options[-2:])
    if len(options) == 3:
        images = along_last_two(images.transpose(2, 3), options[0], neutral).transpose(2, 3)
    return images.contiguous()
