"""How the Dice loss and metric read (batch, channel, voxel) labels."""

from __future__ import annotations

from collections.abc import Iterator

import torch
from torch import Tensor


def one_hot(indices: Tensor, classes: int) -> Tensor:
    return indices == torch.arange(classes, device=indices.device)[:, None]


def ignore_weights(labels: Tensor, ignore_index: int) -> Tensor:
    """Each voxel's weight under `ignore_index`, by MONAI's rule: 0 if ignored, else 1. The labels are floats."""
    if labels.shape[1] == 1:
        return (labels != ignore_index).to(labels.dtype)
    if 0 <= ignore_index < labels.shape[1]:
        return 1 - labels[:, ignore_index : ignore_index + 1]
    return (labels.sum(1, keepdim=True) > 0).to(labels.dtype)


def voxel_chunks(classes: int, *tensors: Tensor) -> Iterator[tuple[Tensor, ...]]:
    """Split the tensors along the voxel axis, so that no temporary is full-sized."""
    # On a CPU the temporaries should fit the cache. On a GPU each chunk costs kernel launches.
    elements = 2**17 if tensors[0].is_cpu else 2**23
    voxels = max(1, elements // max(1, len(tensors[0]) * classes))
    return zip(*(t.split(voxels, dim=2) for t in tensors), strict=True)
