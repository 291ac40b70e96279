"""The taps of torch's `grid_sample` and `interpolate` along one axis, and how they are applied to a lazy image.

Rounding decides which voxel is nearest at a tie, and whether a voxel beside the foreground is 0 or merely tiny. Each of
torch's kernels rounds in its own way, so taps are not computed from a formula. They are measured, by running the kernel
on thin images whose values give away what it read.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from fastcore._lazy.executor import read_values
from fastcore._lazy.filters import gaussian_taps
from fastcore._lazy.image import LazyImage
from fastcore._ops.gather.spec import DIVIDE, WIDE, Instruction, Taps

# torch resizes a 2-D image with another kernel when the output's sides add up to no more than this.
SMALL_PICTURE = 128
# float32 holds this many times a label under 256 exactly.
_EXACT_MULTIPLE = 2**16


def resample_along_axes(image: LazyImage, taps: Sequence[Taps | None]) -> None:
    """Apply the taps, and make the image float32. Voxels that are only looked up keep their narrow storage."""
    has_weights = any(along is not None and along.weights is not None for along in taps)
    if has_weights or (any(taps) and image.is_zero_padded):
        if image.dtype in WIDE:
            image.cast(torch.float32)  # or the steps that follow would run in float64, which is not compiled
        image.resample_separably(taps)
        return
    if any(taps):
        image.look_up([along and along.indices[:, 0] for along in taps])
    image.cast(torch.float32)


def grid_sample_taps(grid: Tensor, length: int, rank: int, mode: str, padding: str, align_corners: bool) -> Taps | None:
    """For the normalized coordinates `grid` along an axis of that length, in an image with `rank` spatial axes."""
    coordinates = grid.new_zeros((1, *(1,) * (rank - 1), len(grid), rank))
    coordinates[..., 0] = grid
    probe = _probe(length, grid.dtype).view(1, 4, *(1,) * (rank - 1), length)
    return _taps_from(F.grid_sample(probe, coordinates, mode, padding, align_corners).view(4, -1), length)


@functools.lru_cache(4096)
def interpolate_taps(
    length: int, size: int, others: tuple[int, ...], mode: str, align_corners: bool | None, dtype: torch.dtype
) -> Taps | None:
    """For resizing an axis from `length` to `size`. `others`, the other axes' output sizes, pick the kernel."""
    if length == size:
        return None
    probe = _probe(length, dtype).view(4, 1, *(1,) * len(others), length)
    resized = F.interpolate(probe, (*others, size), mode=mode, align_corners=align_corners)
    return _taps_from(resized.view(4, -1, size)[:, 0], length)


def resize_bicubic(
    image: LazyImage, size: tuple[int, ...], align_corners: bool | None, dtype: torch.dtype, sigmas: Sequence[float]
) -> None:
    """By torch's kernel, after a Gaussian filter if there are `sigmas`."""
    if sigmas:
        resample_along_axes(
            image, [after_gaussian(None, *axis) for axis in zip(image.spatial_shape, sigmas, strict=True)]
        )
    if size != image.spatial_shape:
        values = read_values(image).to(dtype)[None]
        image.replace_values(F.interpolate(values, size, mode="bicubic", align_corners=align_corners)[0])
    image.cast(torch.float32)


def warp_bicubic(
    image: LazyImage, steps: Sequence[np.ndarray], padding: str, align_corners: bool, dtype: torch.dtype
) -> None:
    """`LazyImage.warp` for a 2-D image, by torch's kernel. To align corners, each axis needs two voxels or more."""
    lengths = np.array(image.spatial_shape)
    places = steps[0].T[:, None] + steps[1].T
    grid = (2 * places + 1 - lengths) / (lengths - align_corners)
    values = read_values(image).to(dtype)[None]
    grid = torch.from_numpy(grid).flip(-1).to(values)[None]
    image.replace_values(F.grid_sample(values, grid, "bicubic", padding, align_corners)[0].float())


def average_areas(image: LazyImage, size: Sequence[int], sigmas: Sequence[float] = ()) -> None:
    """Resize in mode "area", after a Gaussian filter if there are `sigmas`.

    The weights are whole numbers, and a division follows. With rounded fractions, the mean of three 5s could be
    4.9999995, which a cast makes another label. Axes share a pass as long as their sums stay exact.
    """
    rank = len(size)
    taps: list[Taps | None] = [None] * rank
    divisor = 1
    for axis, (length, new) in enumerate(zip(image.spatial_shape, size, strict=True)):
        along, multiple = _area_taps(length, new)
        if divisor > 1 and divisor * multiple > _EXACT_MULTIPLE:
            _sum_and_divide(image, taps, divisor)
            taps, divisor = [None] * rank, 1
        taps[axis] = after_gaussian(along, length, sigmas[axis]) if sigmas else along
        divisor *= multiple
    _sum_and_divide(image, taps, divisor)


def _sum_and_divide(image: LazyImage, taps: Sequence[Taps | None], divisor: int) -> None:
    resample_along_axes(image, taps)
    if divisor > 1:
        image.apply(Instruction(DIVIDE, float(divisor)))


@functools.lru_cache(4096)
def _area_taps(length: int, size: int) -> tuple[Taps | None, int]:
    """Taps for a multiple of the mean of each output's voxels, and that multiple."""
    if length == size:
        return None, 1
    outputs = np.arange(size)[:, None]
    starts, stops = outputs * length // size, -(-(outputs + 1) * length // size)
    counts = stops - starts
    indices = starts + np.arange(counts.max())
    if indices.shape[1] == 1:
        return Taps(indices.astype(np.int32)), 1
    multiple = math.lcm(*set(counts[:, 0].tolist()))
    weights = np.where(indices < stops, multiple // counts, 0)
    return Taps(np.minimum(indices, stops - 1).astype(np.int32), weights.astype(np.float32)), multiple


def after_gaussian(taps: Taps | None, length: int, sigma: float) -> Taps | None:
    """Taps that first smooth the axis as MONAI's `GaussianSmooth` does, with zeros beyond its ends."""
    if sigma <= 0:
        return taps
    smoothing = gaussian_taps(length, sigma)
    if taps is None:
        return smoothing
    assert smoothing.weights is not None
    read, weights = smoothing.indices[taps.indices], smoothing.weights[taps.indices]
    first = read.min((1, 2), keepdims=True)
    merged = np.zeros((len(read), (read - first).max() + 1), np.float32)
    scales = 1 if taps.weights is None else taps.weights[..., None]
    np.add.at(merged, (np.arange(len(read))[:, None, None], read - first), weights * scales)
    return Taps(np.minimum(first[:, 0] + np.arange(merged.shape[1], dtype=np.int32), length - 1), merged)


def _probe(length: int, dtype: torch.dtype) -> Tensor:
    """Masks of the even and of the odd voxels, and each times the voxel's index. An output reads one of each."""
    probe = np.zeros((4, length))
    probe[0, ::2] = probe[1, 1::2] = 1
    probe[2:] = probe[:2] * np.arange(length)
    return torch.from_numpy(probe).to(dtype)


def _taps_from(resampled_probe: Tensor, length: int) -> Taps | None:
    """None if each output is the voxel in its place."""
    found = resampled_probe.numpy().astype(np.float64).T
    weights = found[:, :2]
    indices = np.rint(found[:, 2:] / np.where(weights == 0, 1, weights)).astype(np.int32)
    indices = np.where(weights == 0, indices[:, ::-1], indices)
    if (weights.min(1) == 0).all() and (weights.max(1) == 1).all():
        return None if np.array_equal(indices[:, 0], np.arange(length)) else Taps(indices[:, :1].copy())
    is_swapped = indices[:, :1] > indices[:, 1:]
    indices, weights = np.sort(indices), np.where(is_swapped, weights[:, ::-1], weights)
    # Weights that add up to exactly 1 keep a constant region constant.
    rounded = weights.astype(np.float32)
    rest = 1 - rounded[:, ::-1]
    is_replaced = (weights < weights[:, ::-1]) & (rest > 1e-4) & (np.abs(weights.sum(1, keepdims=True) - 1) < 1e-12)
    return Taps(indices, np.where(is_replaced, rest, rounded))
