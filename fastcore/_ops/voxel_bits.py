"""Scans a label for the voxels of each class, into one bit each."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fastcore._ops.memory import readable
from fastcore._ops.select import cpu_implementation, extension, implementation, threads

BLOCK = 4096  # voxels for each count

_CPP_DTYPES = {torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64, torch.float32, torch.float64}


def scan(label: Tensor, num_classes: int | None, allowed: Tensor | None) -> tuple[np.ndarray, np.ndarray]:
    """For each class, its flat mask as `np.packbits` packs it, and how many of its voxels lie before each block.

    Args:
        label: `(C, ...)`. One channel holds class indices, and several are one-hot.
        num_classes: None for two classes: the foreground, and then the background.
        allowed: A mask, outside of which no voxel counts as background or as a class.
    """
    compiled = cpu_implementation("voxel_bits") if label.is_cpu and label.dtype in _CPP_DTYPES else None
    classes, voxels = 2 if num_classes is None else num_classes, label.numel() // len(label)
    bits = np.zeros((classes, -(-voxels // 64) * 8), np.uint8)
    before = np.zeros((classes, -(-voxels // BLOCK) + 1), np.int64)
    allowed = None if allowed is None else allowed.contiguous().cpu()
    (compiled or implementation("voxel_bits", "reference")).scan(label, num_classes is not None, allowed, bits, before)
    return bits, before


def cpu_scan(label: Tensor, by_class: bool, allowed: Tensor | None, bits: np.ndarray, before: np.ndarray) -> None:
    outputs = torch.from_numpy(bits), torch.from_numpy(before)
    extension().scan_label(readable(label.contiguous()), by_class, allowed, *outputs, threads())


def reference_scan(label: Tensor, by_class: bool, allowed: Tensor | None, bits: np.ndarray, before: np.ndarray) -> None:
    counted: Any = np.True_ if allowed is None else allowed.numpy().ravel()
    masks: Any
    if not by_class:
        foreground = any_channel(label[1:] if len(label) > 1 else label).cpu().numpy().ravel()
        masks = foreground, counted > foreground
    else:
        label = label if len(bits) <= 128 or label.is_floating_point() else label.long()  # an index could overflow
        found = (label[c].bool() if len(label) > 1 else label == c for c in range(len(bits)))
        masks = (mask.cpu().numpy().ravel() & counted for mask in found)
    for row, mask in enumerate(masks):
        packed = np.packbits(mask)
        bits[row, : len(packed)] = packed
        before[row, 1:] = np.cumsum([np.count_nonzero(mask[at : at + BLOCK]) for at in range(0, len(mask), BLOCK)])


def any_channel(values: Tensor) -> Tensor:
    """The voxels that are not 0 in some channel. It is faster than `values.any(0)`."""
    return functools.reduce(torch.logical_or, values[1:], values[0].bool())
