"""The layouts in which C++ reads a batch of images in place. csrc/pitches.h describes them."""

from __future__ import annotations

import functools
import math

from torch import Tensor

from fastcore._ops.memory import readable
from fastcore._ops.transposition import contiguous


def has_contiguous_samples(tensor: Tensor) -> bool:
    """They may lie apart, as the first channels of a wider tensor do."""
    return tensor.is_contiguous() or _are_samples_dense(tensor.shape, tensor.stride())


def planar(batch: Tensor) -> Tensor:
    """The batch, or a copy of it whose samples are contiguous."""
    batch = readable(batch)
    return batch if has_contiguous_samples(batch) else contiguous(batch)


def planar_or_interleaved(batch: Tensor) -> Tensor:
    """`planar`, unless the batch is channels-last, or some of the channels of one that is."""
    if batch.is_contiguous() or _is_interleaved(batch.shape, batch.stride()):
        return readable(batch)
    return planar(batch)


def looks_channels_last(batch: Tensor) -> bool:
    """Whether an op of torch's that keeps its input's layout gives a channels-last result, for several channels."""
    extent = 1
    for axis in (1, *range(batch.dim() - 1, 1, -1), 0):
        if batch.stride(axis) < extent:
            return False
        extent = batch.stride(axis) * batch.shape[axis]
    return batch.shape[1] > 1


@functools.lru_cache(maxsize=1024)
def _are_samples_dense(shape: tuple[int, ...], strides: tuple[int, ...]) -> bool:
    return _are_evenly_spaced(shape[1:], strides[1:], 1) and strides[0] >= math.prod(shape[1:])


@functools.lru_cache(maxsize=1024)
def _is_interleaved(shape: tuple[int, ...], strides: tuple[int, ...]) -> bool:
    pitch = next((step for size, step in zip(shape[:1:-1], strides[:1:-1], strict=True) if size > 1), 0)
    return pitch >= shape[1] > strides[1] == 1 and _are_evenly_spaced(shape[2:], strides[2:], pitch)


def _are_evenly_spaced(shape: tuple[int, ...], strides: tuple[int, ...], pitch: int) -> bool:
    return all(size == 1 or strides[i] == pitch * math.prod(shape[i + 1 :]) for i, size in enumerate(shape))
