"""Moves voxels between a scan's own grid and the grid that the network sees."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from monai.transforms.post import array as stock_post_transforms
from torch import Tensor

from fastcore import transforms
from fastcore._compat import transforms as stock_transforms


@dataclass(frozen=True)
class Placement:
    """How one scan is cropped, turned and resized, in that order. Resizing keeps the outer faces of the voxels fixed,
    so the result does not depend on the direction in which the scan's axes are stored.

    Arrays on the scan's grid have three spatial axes, and those on the network's grid have `len(size)`.
    """

    scan_shape: tuple[int, ...]
    box: tuple[slice, ...]  # the part of the scan that is kept
    axes: tuple[int, ...]  # for each of the network's axes, the scan's
    flipped: tuple[int, ...]  # those of the network's axes that run against the scan's
    size: tuple[int, ...]  # on the network's grid

    @property
    def box_size(self) -> tuple[int, ...]:
        """The size of the part that is kept, in the scan's voxels and in the order of the network's axes."""
        return tuple(self.box[axis].stop - self.box[axis].start for axis in self.axes)

    @property
    def resizes(self) -> bool:
        return self.size != self.box_size

    def image_to_network(self, voxels: np.ndarray, stock: bool = False) -> np.ndarray:
        """An image (channels, x, y, z) as a new float32 array (channels, *size), interpolated linearly."""
        cropped = self._cropped(voxels)
        if self.resizes:  # before it is turned, since the resized image is usually the smaller one
            size = [self.size[axis] for axis in np.argsort(self.axes)]
            resize = transforms.Resize(size, mode=self._linear)
            cropped = _run([resize], torch.from_numpy(cropped.astype(np.float32, order="K")), stock)
        return np.array(self._turned(cropped), np.float32, order="C")

    def labels_to_network(self, labels: np.ndarray) -> np.ndarray:
        """A label map (1, x, y, z) as (1, *size), from the nearest voxels."""
        return np.ascontiguousarray(_resize_nearest(self._turned(self._cropped(labels)), self.size))

    def scores_to_scan(self, scores: Tensor, stock: bool = False) -> np.ndarray:
        """From scores (classes, *size), interpolated linearly, each voxel's best class as (1, x, y, z)."""
        as_discrete = stock_post_transforms.AsDiscrete if stock else transforms.AsDiscrete
        choose = as_discrete(argmax=True, dtype=torch.uint8 if len(scores) <= 256 else torch.int32)
        return self._pasted(_run([transforms.Resize(self.box_size, mode=self._linear), choose], scores, stock))

    def labels_to_scan(self, labels: np.ndarray) -> np.ndarray:
        """A label map (1, *size) as (1, x, y, z), from the nearest voxels."""
        return self._pasted(_resize_nearest(labels, self.box_size))

    @property
    def _linear(self) -> str:
        return "trilinear" if len(self.size) == 3 else "bilinear"

    def _cropped(self, volume: np.ndarray) -> np.ndarray:
        return volume[(slice(None), *(part if axis in self.axes else 0 for axis, part in enumerate(self.box)))]

    def _turned(self, volume: np.ndarray) -> np.ndarray:
        swapped = volume.transpose(0, *(sorted(self.axes).index(axis) + 1 for axis in self.axes))
        return np.flip(swapped, tuple(axis + 1 for axis in self.flipped))

    def _pasted(self, labels: np.ndarray) -> np.ndarray:
        whole = np.zeros((1, *self.scan_shape), labels.dtype)
        self._turned(self._cropped(whole))[...] = labels
        return whole


def _run(steps: list[Any], image: Tensor, stock: bool) -> np.ndarray:
    compose = stock_transforms.Compose if stock else transforms.Compose
    return np.asarray(compose(steps)(image))


def _resize_nearest(labels: np.ndarray, size: tuple[int, ...]) -> np.ndarray:
    """MONAI's `Resize` would make a float32 copy of the whole map."""
    for axis, length in enumerate(size, 1):
        if length != labels.shape[axis]:
            labels = labels.take((2 * np.arange(length) + 1) * labels.shape[axis] // (2 * length), axis)
    return labels
