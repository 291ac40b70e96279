"""The voxels that a crop may be centred on, in a bit each and not MONAI's eight bytes."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torch import Tensor

from fastcore.data._augment.view import View

_BLOCK = 4096  # voxels; a look-up unpacks one block


class Voxels:
    """The flat indices where a mask is true, as a sequence."""

    def __init__(self, mask: np.ndarray) -> None:
        self._bits = np.packbits(mask)
        padded = np.pad(mask, (0, -len(mask) % _BLOCK)).reshape(-1, _BLOCK)
        self._before = np.concatenate([[0], padded.sum(1, dtype=np.uint16).cumsum(dtype=np.int64)])

    def __len__(self) -> int:
        return int(self._before[-1])

    def __getitem__(self, rank: int) -> int:
        block = int(self._before.searchsorted(rank, "right")) - 1
        bits = np.unpackbits(self._bits[block * _BLOCK // 8 : (block + 1) * _BLOCK // 8])
        return block * _BLOCK + int(bits.view(bool).nonzero()[0][rank - self._before[block]])


def lookups(
    label: View, image: View | None, threshold: float, classes: int | None, most: int | None, from_numpy: bool
) -> list[Any]:
    """The foreground and background, or with `classes` each class. For a cached label they are found once."""
    cached = label.stored if label.whole and (image is None or (image.whole and image.stored)) else None
    key = (image and image.stored, threshold, classes, most, from_numpy)
    if cached and key in cached.lookups:
        return cached.lookups[key]
    values = _values(label)
    allowed = None if image is None else (_values(image).to(image.dtype) > threshold).any(0)
    masks: Any
    if classes is None:
        foreground = (values[1:] if len(values) > 1 else values).bool().any(0)
        masks = [foreground, ~foreground if allowed is None else allowed & ~foreground]
        if allowed is None and label.dtype == torch.uint8 and not from_numpy:
            masks[1] = torch.ones_like(
                foreground
            )  # MONAI inverts such a label's bits, and so finds background everywhere
    else:
        values = values if classes <= 128 else values.to(label.dtype)
        masks = (values[c].bool() if len(values) > 1 else values[0] == c for c in range(classes))
        masks = (mask if allowed is None else mask & allowed for mask in masks)
    found = [_voxels(mask.cpu().numpy().ravel(), most) for mask in masks]
    if cached:
        cached.lookups[key] = found
    return found


def _values(view: View) -> Tensor:
    return view.source if view.whole else view.values()


def _voxels(mask: np.ndarray, most: int | None) -> Any:
    count = np.count_nonzero(mask)
    if most and count > most:
        return np.flatnonzero(mask)[np.linspace(0, count - 1, most).round().astype(int)]
    # A rare class is smaller as a list.
    return (
        np.flatnonzero(mask).astype(np.int32) if 32 * count < len(mask) < torch.iinfo(torch.int32).max else Voxels(mask)
    )
