"""Random affine transforms, rotations and grid distortions, and what all rules that sample a grid share.

MONAI's grids hold coordinates in voxels from the image's centre. Here they are separable `steps`: see `LazyImage.warp`.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from monai import transforms as T
from monai.config import USE_COMPILED
from monai.data import get_track_meta
from monai.transforms.utils import create_rotate
from monai.utils import TraceKeys, convert_to_tensor, ensure_tuple_rep, fall_back_tuple, get_equivalent_dtype
from torch import Tensor

from fastcore._compat import releases
from fastcore._compat.transforms import has_fired, set_fired
from fastcore._lazy.image import LazyImage
from fastcore._ops.gather.spec import BORDER, LINEAR, NEAREST, REFLECTION, ZEROS
from fastcore._targets.monai.rules.registry import (
    Images,
    UnsupportedSample,
    apply_to_value,
    common_spatial_shape,
    draw_firing,
    first_image,
    rule,
    with_options,
)
from fastcore._targets.monai.sample import ARRAY, Sample

_MODES = {"nearest": NEAREST, "bilinear": LINEAR, "trilinear": LINEAR, "linear": LINEAR}
_PADDINGS = {"zeros": ZEROS, "border": BORDER, "reflection": REFLECTION}
_TIES = "nearest sampling could fall halfway between voxels"


def unsupported_modes(transform: Any) -> str | None:
    modes, paddings = _each(transform.mode), _each(transform.padding_mode)
    if unknown := [m for m in modes if m not in _MODES] + [p for p in paddings if p not in _PADDINGS]:
        return f"it uses mode {unknown[0]}"
    return "MONAI's compiled resampler is in use" if USE_COMPILED else None


def with_modes(transform: Any, images: Images) -> Any:
    """Each image with its mode and its padding mode."""
    if ARRAY not in images:
        return with_options(transform, images, transform.mode, transform.padding_mode)
    return [(first_image(images), transform.mode, transform.padding_mode)]


def output_size(transform: Any, inner: Any, shape: tuple[int, ...]) -> tuple[int, ...]:
    """The spatial shape that a transform with a `spatial_size` and a `rand_affine_grid`, in `inner`, returns."""
    size = shape if inner.spatial_size is None else fall_back_tuple(inner.spatial_size, shape)
    if not all(isinstance(length, (int, np.integer)) for length in size):
        raise UnsupportedSample("its spatial_size is not of integers")
    if "nearest" in _each(transform.mode):
        grid = inner.rand_affine_grid
        ranges = (*grid.rotate_range, *grid.shear_range, *grid.translate_range, *grid.scale_range)
        # So does a fixed right angle or factor of two, for whole planes, which MONAI then rounds by its own noise.
        if any((new - old) % 2 for new, old in zip(size, shape, strict=True)) or any(map(_is_fixed, ranges)):
            raise UnsupportedSample(_TIES)
    return size


def draw_matrix(grid: Any, rank: int) -> np.ndarray:
    """Have a `RandAffineGrid` draw, and keep its matrix as it would, without making the grid."""
    grid.randomize()
    parameters = (grid.rotate_params, grid.shear_params, grid.translate_params, grid.scale_params)
    grid.affine = T.AffineGrid(*parameters)((1,) * rank, lazy=True)[1].float()
    return grid.affine.numpy().astype(np.float64)


def affine_steps(matrix: np.ndarray, size: Sequence[int]) -> list[np.ndarray]:
    """The grid that a matrix makes of an output's centred coordinates."""
    steps = [np.outer(matrix[:-1, axis], np.arange(length) - (length - 1) / 2) for axis, length in enumerate(size)]
    steps[0] += matrix[:-1, -1:]
    return steps


def sample_grid(
    image: LazyImage, steps: Sequence[np.ndarray], mode: str, padding: str, displacement: Tensor | None = None
) -> None:
    """As MONAI's `Resample`."""
    lengths = np.array(image.spatial_shape)[:, None]
    if 1 in image.spatial_shape:  # MONAI scales its grid as if an axis had two voxels or more
        scale = lengths / np.maximum(lengths, 2)
        steps = [axis * scale for axis in steps]
        if displacement is not None:
            displacement = displacement * displacement.new_tensor(scale).view(-1, *[1] * len(steps))
    image.warp([steps[0] + (lengths - 1) / 2, *steps[1:]], _MODES[mode], _PADDINGS[padding], displacement)


@rule(T.RandAffine, unsupported_options=unsupported_modes)
def rand_affine(transform: Any, images: Images, sample: Sample) -> None:
    image, device = first_image(images), transform.resampler.device
    shape, size = image.spatial_shape, output_size(transform, transform, image.spatial_shape)
    if device is not None and torch.empty(0, device=device).device != image.device:
        raise UnsupportedSample("it moves the data to another device")
    matrix = draw_matrix(transform.rand_affine_grid, len(shape)) if draw_firing(transform) else np.eye(len(shape) + 1)
    steps = affine_steps(matrix, size) if has_fired(transform) or size != shape else None
    _apply_affine(transform, image, steps, transform.mode, transform.padding_mode)


@rule(T.RandAffined, unsupported_options=unsupported_modes)
def rand_affined(transform: Any, images: Images, sample: Sample) -> None:
    inner, shape = transform.rand_affine, common_spatial_shape(images)
    size, steps = output_size(transform, inner, shape), None
    fires = draw_firing(transform)
    inner.randomize()
    if fires or size != shape:
        steps = affine_steps(draw_matrix(inner.rand_affine_grid, len(shape)) if fires else np.eye(len(shape) + 1), size)
    set_fired(transform, steps is not None)
    for image, mode, padding in with_modes(transform, images):
        if steps is None:
            image.cast(torch.float32)
        else:
            inner.randomize()  # MONAI draws again for each key, and uses none of it
            _apply_affine(inner, image, steps, mode, padding)
        image.metadata.wrap_record(transform, shape)


def _apply_affine(transform: Any, image: LazyImage, steps: list[np.ndarray] | None, mode: str, padding: str) -> None:
    shape = image.spatial_shape
    if steps is None:
        image.cast(torch.float32)
    else:
        sample_grid(image, steps, mode, padding)
    if image.metadata.is_tracked:
        # As in MONAI, this is the last matrix that was drawn, even if the transform has not fired this time.
        drawn = transform.rand_affine_grid.get_transformation_matrix()
        options = {"mode": mode, "padding_mode": padding, "do_resampling": steps is not None}
        extra_info = {"affine": drawn, **options, "align_corners": transform.resampler.align_corners}
        image.metadata.push_record(transform, shape, extra_info)
        image.metadata.multiply_affine(_about_centers(drawn.cpu().numpy(), shape, image.spatial_shape))


def _unsupported_rotation(transform: Any) -> str | None:
    inner = getattr(transform, "rand_rotate", transform)
    if (inner.align_corners or any(_each(transform.align_corners))) and not releases.ALIGNS_CORNERS_EXACTLY:
        return releases.OLD_ALIGNMENT
    if any(_each(transform.align_corners)) and "reflection" in _each(transform.padding_mode):
        return "it reflects with align_corners=True"
    if "nearest" in _each(transform.mode) and any(map(_is_fixed, (inner.range_x, inner.range_y, inner.range_z))):
        return _TIES
    dtypes = [get_equivalent_dtype(dtype or inner.dtype, Tensor) for dtype in _each(transform.dtype)]
    if not all(dtype in (torch.float32, torch.float64) for dtype in dtypes):
        return "it computes in neither float32 nor float64"
    return unsupported_modes(transform)


@rule(T.RandRotate, T.RandRotated, unsupported_options=_unsupported_rotation)
def rand_rotate(transform: Any, images: Images, sample: Sample) -> None:
    inner = getattr(transform, "rand_rotate", transform)
    if any(1 in image.spatial_shape for image in images.values()) and any(_each(transform.align_corners)):
        raise UnsupportedSample("it aligns the corners of an axis with one voxel")
    fires = draw_firing(transform)
    if inner is transform:
        entries: Any = [(first_image(images), inner.mode, inner.padding_mode, inner.align_corners, inner.dtype)]
    else:
        inner.randomize()
        options = (transform.mode, transform.padding_mode, transform.align_corners, transform.dtype)
        entries = with_options(transform, images, *options)
    for image, *own_options in entries:
        shape = image.spatial_shape
        if fires:
            _rotate(inner, image, *own_options)
        else:
            image.cast(torch.float32)
        if fires and inner is not transform:
            image.metadata.wrap_record(inner, shape)
        image.metadata.wrap_record(transform, shape)


def _rotate(drawn: Any, image: LazyImage, mode: str, padding: str, align_corners: bool | None, dtype: Any) -> None:
    shape, size = image.spatial_shape, image.spatial_shape
    rotation: Any = create_rotate(len(shape), (drawn.x,) if len(shape) == 2 else (drawn.x, drawn.y, drawn.z))
    if not drawn.keep_size:
        size = tuple(math.floor(extent + 0.5) for extent in np.abs(rotation[:-1, :-1]) @ shape)
    matrix = _about_centers(rotation, shape, size)
    steps = [np.outer(matrix[:-1, axis], np.arange(length)) for axis, length in enumerate(size)]
    image.warp([steps[0] + matrix[:-1, -1:], *steps[1:]], _MODES[mode], _PADDINGS[padding])
    if image.metadata.is_tracked:
        align_corners = drawn.align_corners if align_corners is None else align_corners
        extra_info = {
            "rot_mat": matrix,
            "mode": mode,
            "padding_mode": padding,
            "align_corners": TraceKeys.NONE if align_corners is None else align_corners,
            "dtype": str(get_equivalent_dtype(dtype or drawn.dtype, Tensor)).removeprefix("torch."),
        }
        image.metadata.push_record(drawn, shape, extra_info, "Rotate")
        image.metadata.multiply_affine(matrix)


def _unsupported_distortion(transform: Any) -> str | None:
    return unsupported_modes(
        transform if isinstance(transform, T.MapTransform) else transform.grid_distortion.resampler
    )


@rule(T.RandGridDistortion, T.RandGridDistortiond, unsupported_options=_unsupported_distortion)
def rand_grid_distortion(transform: Any, images: Images, sample: Sample) -> None:
    inner, shape = getattr(transform, "rand_grid_distortion", transform), common_spatial_shape(images)
    if not draw_firing(transform, shape if inner is transform else None):
        if inner is not transform and not releases.SKIPPED_DISTORTION_KEEPS_OTHER_KEYS:
            for key in [key for key in sample.values if key not in images]:
                apply_to_value(lambda value: convert_to_tensor(value, track_meta=get_track_meta()), sample, key)
        return
    if inner is not transform:
        inner.randomize(shape)
    cell_counts, steps = ensure_tuple_rep(inner.grid_distortion.num_cells, len(shape)), []
    for axis, (length, count) in enumerate(zip(shape, cell_counts, strict=True)):
        # Each cell is stretched by its own factor. The first that would pass the end reaches to it instead.
        width, places, low = length // count, np.zeros(length), 0.0
        for cell, stretch in enumerate(inner.distort_steps[axis]):
            span = places[cell * width : (cell + 1) * width]
            high = low + width * stretch if len(span) == width else length
            span[:], low = np.linspace(low, high, len(span)), high
        steps.append(np.outer(np.eye(len(shape))[axis], places - (length - 1) / 2))
    for image, mode, padding in with_modes(
        inner.grid_distortion.resampler if inner is transform else transform, images
    ):
        sample_grid(image, steps, mode, padding)


def _about_centers(matrix: np.ndarray, shape: Sequence[int], size: Sequence[int]) -> np.ndarray:
    """From output indices to input indices, for a matrix that maps the output's centre to the input's."""
    rank, kept = len(shape), min(len(shape), len(matrix) - 1)
    result = np.eye(rank + 1)
    result[:kept, :kept], result[:kept, -1] = matrix[:kept, :kept], matrix[:kept, -1]
    result[:rank, -1] += (np.array(shape) - 1) / 2 - result[:rank, :rank] @ ((np.array(size) - 1) / 2)
    return result


def _each(option: Any) -> Sequence[Any]:
    """A dictionary transform's option has an entry for each key, and an array transform's is that entry."""
    return option if isinstance(option, (tuple, list)) else (option,)


def _is_fixed(limits: Any) -> bool:
    return isinstance(limits, (tuple, list)) and len(limits) == 2 and limits[0] == limits[1] != 0
