"""Connected components of masks and label maps, found by cc3d and measured as runs of equal voxels.

A segmentation has far fewer runs than voxels, so after one pass to find them, counting and selecting cost little.
"""

from __future__ import annotations

import cc3d
import numpy as np
import torch
from torch import Tensor

from fastcore._ops.memory import readable
from fastcore._ops.narrow import narrowest
from fastcore._targets.target import Unsupported

Box = tuple[slice, ...]

_NEIGHBOURS = {2: (4, 8), 3: (6, 18, 26)}  # by the number of axes, then by the connectivity


def as_label_array(image: Tensor) -> np.ndarray:
    """The values on the CPU in a narrow integer dtype. It may share their memory."""
    labels = narrowest(readable(image.detach()))
    if labels.is_floating_point():
        raise Unsupported("a label is not a whole number")
    return labels.cpu().numpy()


def bounding_box(labels: np.ndarray) -> Box | None:
    """The smallest box that holds everything but zeros, if there is any such thing."""
    box: Box = ()
    for axis in range(labels.ndim):
        others = tuple(other for other in range(labels.ndim) if other != axis)
        occupied = np.flatnonzero(np.bitwise_or.reduce(labels[box], others))  # `any` would cast each label first
        if not len(occupied):
            return None
        box += (slice(occupied[0], occupied[-1] + 1),)
    return box


def label_components(labels: np.ndarray, connectivity: int) -> np.ndarray:
    """Numbers from 1 for the connected sets of equal labels, and 0 for the background."""
    labels = np.ascontiguousarray(labels)
    neighbours = _NEIGHBOURS[labels.ndim][connectivity - 1]
    return cc3d.connected_components(labels.view(f"u{labels.itemsize}"), connectivity=neighbours)


class Runs:
    """An array of whole numbers as runs of equal values, in C order."""

    def __init__(self, array: np.ndarray) -> None:
        flat = array.ravel()
        self.shape = array.shape
        self.starts = np.concatenate([[0], np.flatnonzero(flat[1:] != flat[:-1]) + 1])
        self.lengths = np.diff(self.starts, append=flat.size)
        self.values = flat[self.starts]

    def sizes(self) -> np.ndarray:
        """The number of voxels with each value from 0 to the largest."""
        return np.bincount(self.values, self.lengths).astype(np.int64)

    def first_voxels(self) -> np.ndarray:
        """The flat index at which each value from 0 to the largest first occurs, or the last run's if it does not."""
        first = np.full(int(self.values.max()) + 1, self.starts[-1])
        np.minimum.at(first, self.values, self.starts)
        return first

    def voxels(self, is_chosen: np.ndarray) -> tuple[np.ndarray, ...]:
        """The coordinates of the voxels whose value is chosen. `is_chosen` has an entry for each value."""
        chosen = is_chosen[self.values]
        starts, lengths = self.starts[chosen], self.lengths[chosen]
        flat = np.repeat(starts - (lengths.cumsum() - lengths), lengths)
        flat += np.arange(len(flat))
        return np.unravel_index(flat, self.shape)


@torch.inference_mode()  # the image may have been made in that mode, and then allows writes only there
def fill_voxels(image: Tensor, voxels: tuple[np.ndarray, ...], value: float) -> None:
    """Set those voxels in place. Only their coordinates travel to the image's device."""
    if len(voxels[0]):
        image[tuple(torch.from_numpy(along).to(image.device, non_blocking=image.is_cuda) for along in voxels)] = value


def outside_largest(labels: np.ndarray, connectivity: int, count: int) -> tuple[np.ndarray, ...]:
    """The coordinates of the voxels that are not in one of their label's `count` largest components."""
    runs = Runs(label_components(labels, connectivity))
    sizes, first = runs.sizes(), runs.first_voxels()
    components = 1 + np.argsort(first[1:])
    component_labels = labels.flat[first[components]]
    is_dropped = np.zeros(len(sizes), bool)
    for label in np.unique(component_labels):
        own = components[component_labels == label]
        if len(own) > count:
            # The sort is not stable. Equal sizes fall as in MONAI because it is given the same array: a zero for
            # the background, then the sizes in the order of the components' first voxels.
            ranking = np.argsort(np.concatenate([[0], sizes[own]]))[::-1]
            is_dropped[own[ranking[count:-1] - 1]] = True
    return runs.voxels(is_dropped)


def holes(mask: np.ndarray, connectivity: int) -> tuple[np.ndarray, ...]:
    """The coordinates of the voxels outside the mask from which no path outside it leads to the array's border."""
    components = label_components(~mask, connectivity)
    runs = Runs(components)
    is_hole = np.ones(int(runs.values.max()) + 1, bool)
    is_hole[0] = False
    for axis in range(mask.ndim):
        is_hole[components.take([0, -1], axis)] = False
    return runs.voxels(is_hole)
