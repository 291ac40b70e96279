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

_BLOCK = 4096  # voxels; a look-up unpacks one block


class VoxelIndex:
    """The flat indices at which a mask is true, in order. It has a length, and can be indexed."""

    def __init__(self, mask: np.ndarray) -> None:
        self._bits = np.packbits(mask)
        in_blocks = len(mask) // _BLOCK * _BLOCK
        # Adding words adds eight of the mask's bytes at once, and no byte can overflow in 128 additions.
        words = mask[:in_blocks].view(np.uint64).reshape(-1, _BLOCK // 8 // 128, 128).sum(2)
        counts = [[0], words.view(np.uint8).sum(1, dtype=np.int64), [np.count_nonzero(mask[in_blocks:])]]
        self._before = np.concatenate(counts).cumsum()  # how many lie before each block

    def complement(self, size: int) -> VoxelIndex:
        """The index of the other voxels of a mask of that size."""
        other = VoxelIndex.__new__(VoxelIndex)
        # The last byte's spare bits become true, but they come after every rank that can be asked for.
        other._bits = ~self._bits
        other._before = np.minimum(np.arange(len(self._before)) * _BLOCK, size) - self._before
        return other

    def __len__(self) -> int:
        return int(self._before[-1])

    def __getitem__(self, rank: int) -> int:
        block = int(self._before.searchsorted(rank, "right")) - 1
        bits = np.unpackbits(self._bits[block * _BLOCK // 8 : (block + 1) * _BLOCK // 8])
        return block * _BLOCK + int(bits.view(bool).nonzero()[0][rank - self._before[block]])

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

    With an image, only the voxels above the threshold count as background or as a class. The result is kept with a
    cached label, unless the label or the image can change unnoticed, and also serves that label flipped or turned.
    """
    options = (image_threshold, num_classes, is_from_numpy)
    guides = [label] if image is None else [label, image]
    cached = [guide.cached for guide in guides if guide.cached and _is_reoriented_at_most(guide, label.orientation)]
    if len(cached) < len(guides) or (kept := cached[0].lookups) is None or cached[-1].lookups is None:
        return _search([(read_values(guide), guide.dtype) for guide in guides], *options, max_per_class, False)
    is_moved = label.orientation != UNCHANGED_ORIENTATION
    max_count = None if is_moved else max_per_class  # which voxels it keeps depends on their order
    key = (image and image.cached, image_threshold, num_classes, max_count, is_from_numpy)
    if key not in kept:
        kept[key] = _search([(array.values, array.dtype) for array in cached], *options, max_count, True)
    if not is_moved:
        return kept[key]
    shape = (1,) * (4 - label.ndim) + cached[0].values.shape[1:]
    return [ReorientedIndex(index, shape, label.orientation, max_per_class) for index in kept[key]]


def _is_reoriented_at_most(image: LazyImage, orientation: Orientation) -> bool:
    """Whether a cached image is all of its cached array, in that orientation and with no other change."""
    assert image.cached is not None
    is_whole = image.resample.is_window and math.prod(image.shape) == image.cached.values.numel()
    return is_whole and not image.program and image.orientation == orientation


def _search(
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
    allowed = next((_any_channel(image.to(wide) > image_threshold) for image, wide in images), None)
    masks: Any
    if num_classes is None:
        foreground = _any_channel(values[1:] if len(values) > 1 else values)
        if allowed is not None:
            masks = [foreground, allowed > foreground]
        elif dtype == torch.uint8 and not is_from_numpy:
            masks = [foreground, np.ones_like(foreground)]  # MONAI inverts a uint8 tensor's bits: no voxel becomes 0
        elif not is_kept:
            index = VoxelIndex(foreground)
            return [index, index.complement(len(foreground))]
        else:
            masks = [foreground, ~foreground]
    else:
        values = values if num_classes <= 128 else values.to(dtype)
        masks = (_any_channel(values[c, None] if len(values) > 1 else values == c) for c in range(num_classes))
        masks = (mask if allowed is None else mask & allowed for mask in masks)
    return [_indices(mask, max_count, is_kept) for mask in masks]


def _any_channel(values: Tensor) -> np.ndarray:
    """A flat mask, on the host, of the voxels that are not 0 in some channel."""
    mask = values[0].bool()
    for channel in values[1:]:
        mask = mask | channel.bool()
    # `numpy()` marks a tensor's memory as one that NumPy can write to, so a bool label is copied first.
    return mask.to("cpu", copy=mask.dtype == values.dtype).numpy().ravel()


def _indices(mask: np.ndarray, max_count: int | None, is_kept: bool) -> Any:
    index = VoxelIndex(mask)
    if max_count and len(index) > max_count:
        return np.flatnonzero(mask)[_spread_ranks(len(index), max_count)]
    is_smaller_as_a_list = 32 * len(index) < len(mask) < np.iinfo(np.int32).max
    return np.flatnonzero(mask).astype(np.int32) if is_kept and is_smaller_as_a_list else index


def _spread_ranks(length: int, count: int) -> np.ndarray:
    """Which of a class's voxels MONAI keeps under `max_samples_per_class`."""
    return np.linspace(0, length - 1, count).round().astype(int)
