"""Finds the voxels on which patches may be centred."""

from __future__ import annotations

import numpy as np

CENTRES_PER_CLASS = 2000
_CHUNK = 2**20  # voxels


def class_indices(label: np.ndarray, classes: int, most: int = CENTRES_PER_CLASS) -> list[np.ndarray]:
    """For each class, the flat indices of at most that many of its voxels, evenly spaced.

    They are those of MONAI's `ClassesToIndices`, which takes a pass over the label for each class.
    """
    flat = label.reshape(-1)
    starts = range(0, len(flat), _CHUNK)
    counts = np.array([np.bincount(flat[start : start + _CHUNK], minlength=classes) for start in starts])
    # A wanted voxel is known by its class, and by its rank among the voxels of that class.
    wanted = [np.linspace(0, total - 1, min(total, most)).round().astype(np.int64) for total in counts.sum(0)]
    lengths = [len(ranks) for ranks in wanted]
    numbers, ranks = np.repeat(np.arange(classes), lengths), np.concatenate(wanted)
    indices = np.empty_like(ranks)
    for start, in_chunk in zip(starts, counts, strict=True):
        is_here = (ranks >= 0) & (ranks < in_chunk[numbers])
        by_class = np.argsort(flat[start : start + _CHUNK], kind="stable")
        indices[is_here] = start + by_class[(in_chunk.cumsum() - in_chunk)[numbers[is_here]] + ranks[is_here]]
        ranks -= in_chunk[numbers]
    return np.split(indices, np.cumsum(lengths)[:-1])
