"""The voxels on which a label crop may be centred, in one bit each and not MONAI's eight bytes."""

from __future__ import annotations

import functools
import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fastcore._lazy.executor import read_values
from fastcore._lazy.image import LazyImage
from fastcore._lazy.stages import UNCHANGED_ORIENTATION, Orientation
from fastcore._ops.voxel_bits import BLOCK, any_channel, scan


class VoxelIndex:
    """The flat indices at which a mask is true, in order. It has a length, and can be indexed.

    Its arguments are one class's rows of what `scan` returns.
    """

    def __init__(self, bits: np.ndarray, before: np.ndarray) -> None:
        self._bits, self._before = bits, before

    def __len__(self) -> int:
        return int(self._before[-1])

    def __getitem__(self, rank: int) -> int:
        block = int(self._before.searchsorted(rank, "right")) - 1
        bits = np.unpackbits(self._bits[block * BLOCK // 8 : (block + 1) * BLOCK // 8])
        return block * BLOCK + int(bits.view(bool).nonzero()[0][rank - self._before[block]])

    def all(self) -> np.ndarray:
        return np.unpackbits(self._bits).view(bool).nonzero()[0][: len(self)]  # the last byte may be filled up

    def is_set(self, indices: np.ndarray) -> np.ndarray:
        """The mask's value, 0 or 1, at some flat indices."""
        return self._bits[indices >> 3] >> (7 - (indices & 7)) & 1

    def line_counts(self, shape: tuple[int, ...], axis: int) -> np.ndarray:
        """The mask, in that shape, summed over `axis`, which is kept with a length of 1."""
        counts = vars(self).setdefault("_line_counts", {})  # an index may have been pickled without it
        if axis not in counts:
            mask = np.unpackbits(self._bits, count=math.prod(shape)).reshape(shape)
            counts[axis] = mask.sum(axis, np.min_scalar_type(shape[axis]), keepdims=True)
        return counts[axis]


class ReorientedIndex:
    """The flat indices of a mask after flips and quarter turns, found from those of the mask as it is cached.

    A look-up needs neither the moved mask nor the label itself, which may be on a GPU.
    """

    def __init__(
        self, index: VoxelIndex | np.ndarray, shape: tuple[int, ...], orientation: Orientation, max_count: int | None
    ) -> None:
        self._index, self._shape, self._orientation = index, shape, orientation
        self._ranks = _spread_ranks(len(index), max_count) if max_count and len(index) > max_count else None

    def __len__(self) -> int:
        return len(self._index if self._ranks is None else self._ranks)

    def __getitem__(self, rank: int) -> int:
        rank = rank if self._ranks is None else self._ranks[rank]
        if isinstance(self._index, np.ndarray):
            self._moved_indices.partition(rank)
            return int(self._moved_indices[rank])
        # Find the line, along the last axis, that holds the voxel. Then read that line alone.
        line = int(self._line_ends.searchsorted(rank, "right"))
        first, second, last = (np.arange(self._shape[axis])[:: -1 if flip else 1] for axis, flip in self._orientation)
        at = first[line // len(second)], second[line % len(second)], last
        axes = (axis for axis, _ in self._orientation)
        indices: Any = sum(along * math.prod(self._shape[axis + 1 :]) for along, axis in zip(at, axes, strict=True))
        return line * len(last) + int(self._index.is_set(indices).nonzero()[0][rank - self._line_ends[line]])

    @functools.cached_property
    def _moved_indices(self) -> np.ndarray:
        """In no order."""
        assert isinstance(self._index, np.ndarray)
        at, moved = np.unravel_index(self._index, self._shape), np.zeros(len(self._index), np.int64)
        for axis, is_flipped in self._orientation:
            moved = moved * self._shape[axis] + (self._shape[axis] - 1 - at[axis] if is_flipped else at[axis])
        return moved

    @functools.cached_property
    def _line_ends(self) -> np.ndarray:
        """How many voxels lie in each line and all before it."""
        assert isinstance(self._index, VoxelIndex)
        counts = self._index.line_counts(self._shape, self._orientation[2][0])
        flipped = np.flip(counts, tuple(axis for axis, is_flipped in self._orientation if is_flipped))
        return flipped.transpose([axis for axis, _ in self._orientation]).cumsum(dtype=np.int64)


def index_voxels(
    label: LazyImage,
    image: LazyImage | None,
    image_threshold: float,
    num_classes: int | None,
    max_per_class: int | None,
    is_from_numpy: bool,
) -> list[Any]:
    """The foreground's and the background's indices or, with `num_classes`, those of each class.

    With an image, only the voxels above the threshold count as background or as a class. A cached label is searched
    where it lies, even after flips and turns. The result is kept with it, unless the label or the image can change.
    """
    options = (image_threshold, num_classes, is_from_numpy)
    guides = [label] if image is None else [label, image]
    cached = [guide.cached for guide in guides if guide.cached and _is_reoriented_at_most(guide, label.orientation)]
    if len(cached) < len(guides):
        return search([(read_values(guide), guide.dtype) for guide in guides], *options, max_per_class, False)
    is_moved = label.orientation != UNCHANGED_ORIENTATION
    max_count = None if is_moved else max_per_class  # which voxels it keeps depends on their order
    key = (image and image.cached, image_threshold, num_classes, max_count, is_from_numpy)
    is_kept = cached[0].lookups is not None and cached[-1].lookups is not None
    kept: Any = cached[0].lookups if is_kept else {}
    if key not in kept:
        kept[key] = search([(array.values, array.dtype) for array in cached], *options, max_count, is_kept)
    if not is_moved:
        return kept[key]
    shape = (1,) * (4 - label.ndim) + cached[0].values.shape[1:]
    return [ReorientedIndex(index, shape, label.orientation, max_per_class) for index in kept[key]]


def _is_reoriented_at_most(image: LazyImage, orientation: Orientation) -> bool:
    """Whether a cached image is all of its cached array, in that orientation and with no other change."""
    assert image.cached is not None
    is_whole = image.resample.is_window and math.prod(image.shape) == image.cached.values.numel()
    return is_whole and not image.program and image.orientation == orientation


def search(
    guides: list[tuple[Tensor, torch.dtype]],
    image_threshold: float,
    num_classes: int | None,
    is_from_numpy: bool,
    max_count: int | None,
    is_kept: bool,
) -> list[Any]:
    """The indices of each class. `guides` has the label, and perhaps the image, each with the dtype it stands for."""
    (values, dtype), *images = guides
    # A narrow dtype might not hold the threshold, or might round it.
    allowed = next((any_channel(image.to(wide) > image_threshold) for image, wide in images), None)
    bits, before = scan(values, num_classes, allowed)
    size = values.numel() // len(values)
    if num_classes is None and allowed is None and dtype == torch.uint8 and not is_from_numpy:
        # MONAI inverts a uint8 tensor's bits, so no voxel becomes 0, and all count as background.
        bits[1], before[1] = 255, np.minimum(np.arange(before.shape[1]) * BLOCK, size)
    return [_indices(*rows, size, max_count, is_kept) for rows in zip(bits, before, strict=True)]


def _indices(bits: np.ndarray, before: np.ndarray, size: int, max_count: int | None, is_kept: bool) -> Any:
    count, bits = int(before[-1]), bits[: -(-size // 8)]
    is_thinned = max_count and count > max_count
    is_smaller_as_a_list = 32 * count < size < 2**31
    if not is_thinned and not (is_kept and is_smaller_as_a_list):
        return VoxelIndex(bits.copy() if is_kept else bits, before)  # a row would keep the other classes' bits alive
    indices = np.unpackbits(bits, count=size).view(bool).nonzero()[0]
    return indices[_spread_ranks(count, max_count)] if max_count and is_thinned else indices.astype(np.int32)


def _spread_ranks(length: int, count: int) -> np.ndarray:
    """Which of a class's voxels MONAI keeps under `max_samples_per_class`."""
    return np.linspace(0, length - 1, count).round().astype(int)
