"""MONAI's `spatial_resample` for a lazy image: from the grid of one affine to that of another."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from monai.config import USE_COMPILED
from monai.data.utils import AFFINE_TOL
from monai.networks.layers import AffineTransform
from monai.networks.utils import to_norm_affine
from torch import Tensor

from fastcore._compat import releases
from fastcore._lazy.executor import read_values
from fastcore._lazy.image import LazyImage
from fastcore._lazy.interpolation import grid_sample_taps, resample_along_axes
from fastcore._ops.gather.spec import BORDER, LINEAR, REFLECTION, ZEROS, Taps
from fastcore._targets.monai.rules.dtypes import FULL_FLOATS
from fastcore._targets.monai.rules.registry import UnsupportedSample

MODES = {"nearest": "nearest", "bilinear": "bilinear", "trilinear": "bilinear", "linear": "bilinear"}
PADDINGS = {"zeros": ZEROS, "border": BORDER, "reflection": REFLECTION}
_NEGLIGIBLE_SHEAR = 1e-5  # in voxels: less than float32 resolves at the far end of a scan


class Sampling(NamedTuple):
    """The options of `grid_sample`, and the dtype of its coordinates."""

    mode: str
    padding: str
    align_corners: bool
    dtype: torch.dtype

    @classmethod
    def of(cls, mode: Any, padding: Any, align_corners: Any, dtype: Any) -> Sampling:
        """From MONAI's options, if they can be reproduced."""
        if reason := unsupported_sampling([mode], [padding]) or unsupported_alignment(align_corners):
            raise UnsupportedSample(reason)
        if dtype not in FULL_FLOATS or align_corners is None:
            raise UnsupportedSample(f"it samples in {dtype} with align_corners={align_corners}")
        return cls(MODES[mode], str(padding), align_corners, dtype)


def unsupported_sampling(modes: Sequence[Any], paddings: Sequence[Any]) -> str | None:
    if unknown := [mode for mode in modes if mode not in MODES]:
        return f"its mode is {unknown[0]}, and not nearest or linear"
    if unknown := [padding for padding in paddings if padding not in PADDINGS]:
        return f"its padding_mode is {unknown[0]}, and not zeros, border or reflection"
    return "MONAI's compiled resampler is in use" if USE_COMPILED else None


def unsupported_alignment(align_corners: Any) -> str | None:
    if align_corners is not None and type(align_corners) is not bool:
        return f"its align_corners is {align_corners!r}, and not a bool"
    return releases.OLD_ALIGNMENT if align_corners and not releases.ALIGNS_CORNERS_EXACTLY else None


def index_steps(matrix: np.ndarray, size: Sequence[int], is_centered: bool = False) -> list[np.ndarray]:
    """For `LazyImage.warp`: the grid that a matrix makes of the output's indices, or of those from its centre."""
    matrix = np.asarray(matrix)
    steps = [matrix[:-1, axis, None] * _indices(length, is_centered) for axis, length in enumerate(size)]
    steps[0] += matrix[:-1, -1:]
    return steps


@functools.lru_cache(256)
def _indices(length: int, is_centered: bool) -> np.ndarray:
    return np.arange(length) - (length - 1) / 2 * is_centered


def spatial_affine(affine: Any, rank: int) -> np.ndarray:
    """A new float64 affine for exactly that many axes, as `to_affine_nd` gives."""
    given, kept = np.asarray(affine), min(rank, len(affine) - 1)
    result = np.eye(rank + 1)
    result[:kept, :kept], result[:kept, -1] = given[:kept, :kept], given[:kept, -1]
    return result


def regrid(image: LazyImage, source: np.ndarray, target: np.ndarray, size: tuple[int, ...], how: Sampling) -> None:
    """Resample an image whose affine is `source` to the affine `target`, and update its own. It becomes float32."""
    shape, matrix = image.spatial_shape, spatial_affine(np.linalg.solve(source, target), len(size))
    if size == shape and (_is_close(source, target) or _is_close(matrix, np.eye(len(matrix)))):
        image.cast(torch.float32)
        return
    affine = image.metadata.affine().double()
    image.metadata.set_affine(affine @ torch.from_numpy(spatial_affine(matrix, len(affine) - 1)))
    if found := _separable_taps(matrix.tobytes(), shape, size, how, image.device.type == "cpu"):
        order, taps = found
        if order != tuple(range(len(size))):
            image.permute(order)
        resample_along_axes(image, taps)
    # With align_corners, torch reflects about other points than the gather, and collapses an axis of one voxel.
    elif how.mode == "bilinear" and not (how.align_corners and (how.padding == "reflection" or 1 in shape + size)):
        image.warp(index_steps(matrix, size), LINEAR, PADDINGS[how.padding])
    else:
        _sample_with_torch(image, matrix, size, how)


def _is_close(actual: np.ndarray, expected: np.ndarray) -> bool:
    """As MONAI's `allclose` with its tolerance for affines."""
    return bool((np.abs(actual - expected) <= AFFINE_TOL + 1e-5 * np.abs(expected)).all())


@functools.lru_cache(256)
def _separable_taps(
    matrix_bytes: bytes, shape: tuple[int, ...], size: tuple[int, ...], how: Sampling, is_on_cpu: bool
) -> tuple[tuple[int, ...], list[Taps | None]] | None:
    """The source axis that each output axis follows, and its taps. None if the other axes have a say in them."""
    rank = len(size)
    matrix = np.frombuffer(matrix_bytes).reshape(rank + 1, rank + 1)
    order = tuple(np.abs(matrix[:rank, :rank]).argmax(0).tolist())
    if len(set(order)) < rank:
        return None
    theta = to_norm_affine(torch.tensor(matrix, dtype=how.dtype)[None], shape, size, how.align_corners)[0]
    found = []
    for axis, source_axis in enumerate(order):
        row, length = theta[source_axis], shape[source_axis]
        grid = _base_grid(size[axis], how) * row[axis] + row[rank]
        # How far the other axes can move a normalized coordinate.
        shear = sum(abs(entry) for other, entry in enumerate(row[:rank].tolist()) if other != axis)
        options = (length, rank, how.mode, how.padding, how.align_corners)
        if how.mode == "bilinear":
            if shear * length / 2 > _NEGLIGIBLE_SHEAR:
                return None
        elif shear or not is_on_cpu:  # a GPU rounds in its own way
            doubt = shear + 16 * torch.finfo(how.dtype).eps * max(1, grid.abs().max().item())
            low, high = (grid_sample_taps(grid + shift, *options) for shift in (-doubt, doubt))
            if doubt * length > 1 or not _are_equal(low, high):
                return None
        found.append(grid_sample_taps(grid, *options))
    return order, found


def _base_grid(size: int, how: Sampling) -> Tensor:
    """The normalized coordinates of an output axis, rounded as in `affine_grid`."""
    if size == 1:
        return torch.zeros(1, dtype=how.dtype)
    grid = torch.linspace(-1, 1, size, dtype=how.dtype)
    return grid if how.align_corners else grid * (size - 1) / size


def _are_equal(first: Any, second: Any) -> bool:
    if first is None or second is None:
        return first is second
    return all(map(np.array_equal, first, second))


def _sample_with_torch(image: LazyImage, matrix: np.ndarray, size: tuple[int, ...], how: Sampling) -> None:
    """Only torch's own ops on the whole grid round every tie as MONAI does. The sample's other images stay fused."""
    values = read_values(image).to(how.dtype)
    sampler = AffineTransform(mode=how.mode, padding_mode=how.padding, align_corners=how.align_corners)
    image.replace_values(sampler(values[None], torch.from_numpy(matrix).to(values), size)[0].float())
