"""The voxels on which a label crop may be centred, in one bit each and not MONAI's eight bytes."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torch import Tensor

from fastcore._lazy.executor import read_values
from fastcore._lazy.image import LazyImage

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
    cached label, unless the label or the image can change unnoticed.
    """
    kept = _kept_lookups(label) if image is None or _kept_lookups(image) is not None else None
    key = (image and image.cached, image_threshold, num_classes, max_per_class, is_from_numpy)
    if kept is not None and key in kept:
        return kept[key]
    values = read_values(label)
    # A narrow dtype might not hold the threshold, or might round it.
    allowed = None if image is None else _any_channel(read_values(image).to(image.dtype) > image_threshold)
    masks: Any
    if num_classes is None:
        foreground = _any_channel(values[1:] if len(values) > 1 else values)
        if allowed is not None:
            masks = [foreground, allowed > foreground]
        elif label.dtype == torch.uint8 and not is_from_numpy:
            masks = [foreground, np.ones_like(foreground)]  # MONAI inverts a uint8 tensor's bits: no voxel becomes 0
        elif kept is None:
            index = VoxelIndex(foreground)
            return [index, index.complement(len(foreground))]
        else:
            masks = [foreground, ~foreground]
    else:
        values = values if num_classes <= 128 else values.to(label.dtype)
        masks = (_any_channel(values[c, None] if len(values) > 1 else values == c) for c in range(num_classes))
        masks = (mask if allowed is None else mask & allowed for mask in masks)
    found = [_indices(mask, max_per_class, kept is not None) for mask in masks]
    if kept is not None:
        kept[key] = found
    return found


def _kept_lookups(image: LazyImage) -> dict[Any, Any] | None:
    return image.cached.lookups if image.cached and image.is_identity else None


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
        return np.flatnonzero(mask)[np.linspace(0, len(index) - 1, max_count).round().astype(int)]
    is_smaller_as_a_list = 32 * len(index) < len(mask) < np.iinfo(np.int32).max
    return np.flatnonzero(mask).astype(np.int32) if is_kept and is_smaller_as_a_list else index
