"""Affine transforms, rotations and grid distortions, and what all rules that sample a grid share.

MONAI's grids hold coordinates in voxels from the image's centre. Here they are separable `steps`: see `LazyImage.warp`.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from monai import transforms as T
from monai.data import get_track_meta
from monai.transforms.utils import create_rotate, create_scale, create_shear, create_translate
from monai.utils import TraceKeys, convert_to_tensor, ensure_tuple_rep, fall_back_tuple
from torch import Tensor

from fastcore._compat import releases
from fastcore._compat.transforms import cached_grid, set_fired
from fastcore._lazy.image import LazyImage
from fastcore._lazy.interpolation import warp_bicubic
from fastcore._ops.gather.spec import LINEAR, NEAREST
from fastcore._targets.monai.rules import dtypes, regrid
from fastcore._targets.monai.rules.forms import (
    apply_to_value,
    array_form,
    common_shape,
    draw_both,
    with_options,
    wrap_records,
)
from fastcore._targets.monai.rules.registry import SAMPLER, Images, UnsupportedSample, rule
from fastcore._targets.monai.sample import Sample

_TIES = "nearest sampling could fall halfway between voxels"


def unsupported_grid(transform: Any) -> str | None:
    """For a transform that samples a grid through a `Resample`, whose options it leaves at their defaults."""
    inner = array_form(transform)
    resampler, grid = getattr(inner, "grid_distortion", inner).resampler, getattr(inner, "rand_affine_grid", None)
    if not resampler.norm_coords or resampler.align_corners is not False or resampler.dtype is not np.float64:
        return "an option of its resampler has been changed"
    if grid and grid.dtype is not np.float32:
        return "the dtype of its grid has been changed"
    if grid and grid.device is not None and not _exists(grid.device):
        return f"its device, {grid.device}, is neither the CPU nor a GPU of this machine"
    owner = mode_owner(transform)
    return regrid.unsupported_sampling(_each(owner.mode), _each(owner.padding_mode))


def mode_owner(transform: Any) -> Any:
    """What holds a warp's `mode` and `padding_mode`."""
    return transform.grid_distortion.resampler if type(transform) is T.RandGridDistortion else transform


def with_modes(transform: Any, images: Images) -> list[tuple[Any, ...]]:
    return with_options(transform, images, mode_owner(transform), "mode", "padding_mode")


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
    matrix: Any = np.eye(rank + 1)
    for create, own in zip((create_rotate, create_shear, create_translate, create_scale), parameters, strict=True):
        matrix = matrix @ create(rank, own) if own else matrix  # type: ignore[operator, unused-ignore]
    grid.affine = torch.from_numpy(matrix := matrix.astype(np.float32))
    return matrix.astype(np.float64)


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
    _warp(image, [steps[0] + (lengths - 1) / 2, *steps[1:]], mode, padding, displacement)


def _warp(image: LazyImage, steps: list[np.ndarray], mode: str, padding: str, displacement: Any = None) -> None:
    image.warp(steps, NEAREST if mode == "nearest" else LINEAR, regrid.PADDINGS[padding], displacement)


@rule(T.RandAffine, T.RandAffined, unsupported_options=unsupported_grid)
def rand_affine(transform: Any, images: Images, sample: Sample) -> None:
    inner, shape = array_form(transform), common_shape(images)
    size, steps, rows = output_size(transform, inner, shape), None, with_modes(transform, images)
    if (grid := cached_grid(inner)) is not None and grid.shape[1:] != size:
        raise UnsupportedSample("its spatial_size has been changed, and MONAI keeps a grid of the old size")
    device = inner.resampler.device if inner is transform else None
    if device is not None and torch.empty(0, device=device).device != rows[0][0].device:
        raise UnsupportedSample("it moves the data to another device")
    if (fires := draw_both(transform, always=True)) or size != shape:
        matrix = draw_matrix(inner.rand_affine_grid, len(shape)) if fires else np.eye(len(shape) + 1)
        steps = regrid.index_steps(matrix, size, is_centered=True)
    if inner is transform:
        _apply_affine(inner, steps, *rows[0])
        return
    set_fired(transform, steps is not None)
    for image, mode, padding in rows:
        if steps is not None:
            inner.randomize()  # MONAI draws again for each key, and uses none of it
            _apply_affine(inner, steps, image, mode, padding)
        image.cast(torch.float32)
        image.metadata.wrap_record(transform, shape)


def _apply_affine(transform: Any, steps: list[np.ndarray] | None, image: LazyImage, mode: str, padding: str) -> None:
    shape = image.spatial_shape
    if steps is None:
        image.cast(torch.float32)
    else:
        sample_grid(image, steps, mode, padding)
    if image.metadata.is_tracked:
        # As in MONAI, this is the last matrix that was drawn, even if the transform has not fired this time.
        drawn = transform.rand_affine_grid.get_transformation_matrix()
        _record_affine(transform, image, shape, drawn, mode=mode, padding_mode=padding, do_resampling=steps is not None)


def _record_affine(transform: Any, image: LazyImage, shape: tuple[int, ...], matrix: Tensor, **options: Any) -> None:
    extra_info = {"affine": matrix, **options, "align_corners": transform.resampler.align_corners}
    image.metadata.push_record(transform, shape, extra_info)
    image.metadata.multiply_affine(_about_centers(matrix.cpu().numpy(), shape, image.spatial_shape))


def _unsupported_affine(transform: Any) -> str | None:
    inner = array_form(transform)
    grid, resampler = inner.affine_grid, inner.resampler
    if bool(inner.image_only) != (inner is transform):
        return "it returns its matrix too; set image_only=True" if inner is transform else "it has image_only=True"
    if not resampler.norm_coords or resampler.align_corners is not False or grid.align_corners is not False:
        return "it has normalized=True or align_corners=True"
    if grid.device is not None or {grid.dtype, dtypes.of(resampler.dtype)}.difference(dtypes.FULL_FLOATS):
        return "it has a device, or a dtype other than float32 and float64"
    return regrid.unsupported_sampling(_each(transform.mode), _each(transform.padding_mode))


@rule(T.Affine, T.Affined, unsupported_options=_unsupported_affine)
def affine(transform: Any, images: Images, sample: Sample) -> None:
    """A fixed matrix often samples whole planes halfway between voxels, so MONAI's code does the nearest sampling."""
    inner = array_form(transform)
    for key, (image, mode, padding) in zip(
        images, with_options(transform, images, inner, "mode", "padding_mode"), strict=True
    ):
        shape = image.spatial_shape
        size = fall_back_tuple(inner.spatial_size, shape)
        if mode == "nearest" or not all(type(length) is int for length in size):
            apply_to_value(inner, sample, key, None, mode, padding, False)
            sample.set(key, sample.values[key] if inner is transform else sample.values[key][0])
            continue
        matrix = convert_to_tensor(inner.affine_grid(size, lazy=True)[1], inner.affine_grid.dtype)
        sample_grid(image, regrid.index_steps(matrix.cpu().double().numpy(), size, is_centered=True), mode, padding)
        _record_affine(inner, image, shape, matrix.cpu(), mode=mode, padding_mode=padding, do_resampling=True)


def _unsupported_rotation(transform: Any) -> str | None:
    inner, modes = array_form(transform), _each(transform.mode)
    is_random = isinstance(inner, T.RandRotate)
    if is_random and "nearest" in modes and any(map(_is_fixed, (inner.range_x, inner.range_y, inner.range_z))):
        return _TIES
    return regrid.unsupported_sampling([mode for mode in modes if mode != "bicubic"], _each(transform.padding_mode))


@rule(T.Rotate, T.Rotated, unsupported_options=_unsupported_rotation, relies_on=SAMPLER)
def rotate(transform: Any, images: Images, sample: Sample) -> None:
    """As in `affine`, MONAI's code does the nearest sampling."""
    inner = array_form(transform)
    order = {"rotate_order": inner.rotate_order} if releases.SINCE_1_6_1 else {}
    for key, (image, *options) in zip(images, _rotation_options(transform, images), strict=True):
        if options[0] == "nearest":
            apply_to_value(inner, sample, key, *options, False)
        else:
            angles = ensure_tuple_rep(inner.angle, 1 if image.ndim == 3 else 3)
            _rotate(inner, create_rotate(image.ndim - 1, angles, **order), None, image, *options)


@rule(T.RandRotate, T.RandRotated, unsupported_options=_unsupported_rotation, relies_on=SAMPLER)
def rand_rotate(transform: Any, images: Images, sample: Sample) -> None:
    inner, rows = array_form(transform), _rotation_options(transform, images)
    fires = draw_both(transform, always=True)
    for image, *options in rows:
        if fires:
            angles = (inner.x,) if image.ndim == 3 else (inner.x, inner.y, inner.z)
            _rotate(inner, create_rotate(image.ndim - 1, angles), "Rotate", image, *options)
        image.cast(torch.float32)
        wrap_records(transform, image)


def _rotation_options(transform: Any, images: Images) -> list[tuple[Any, ...]]:
    rows = with_options(transform, images, array_form(transform), "mode", "padding_mode", "align_corners", "dtype")
    for image, mode, padding, align_corners, dtype in rows:
        if mode == "bicubic" and image.ndim != 3:
            raise UnsupportedSample("its mode is bicubic, which is for 2-D images")
        dtypes.require(dtypes.of(dtype, image.dtype))
        if reason := regrid.unsupported_alignment(align_corners):
            raise UnsupportedSample(reason)
        if align_corners and (padding == "reflection" or 1 in image.spatial_shape):
            raise UnsupportedSample("it has align_corners=True, and reflects or meets an axis of one voxel")
    return rows


def _rotate(rotator: Any, rotation: Any, name: str | None, image: LazyImage, *given: Any) -> None:
    mode, padding, align_corners, dtype = given
    shape, size, dtype = image.spatial_shape, image.spatial_shape, dtypes.of(dtype, image.dtype)
    if not rotator.keep_size:
        size = tuple(math.floor(extent + 0.5) for extent in np.abs(rotation[:-1, :-1]) @ shape)
    matrix = _about_centers(rotation, shape, size)
    if mode == "bicubic":
        warp_bicubic(image, regrid.index_steps(matrix, size), str(padding), bool(align_corners), dtype)
    else:
        _warp(image, regrid.index_steps(matrix, size), mode, padding)
    if image.metadata.is_tracked:
        align_corners = TraceKeys.NONE if align_corners is None else align_corners
        options = {"mode": mode, "padding_mode": padding, "align_corners": align_corners, "dtype": str(dtype)[6:]}
        image.metadata.push_record(rotator, shape, {"rot_mat": matrix, **options}, name)
        image.metadata.multiply_affine(matrix)


@rule(T.RandGridDistortion, T.RandGridDistortiond, unsupported_options=unsupported_grid)
def rand_grid_distortion(transform: Any, images: Images, sample: Sample) -> None:
    inner, shape = array_form(transform), common_shape(images)
    if inner.num_cells != inner.grid_distortion.num_cells:
        raise UnsupportedSample("its num_cells has been changed, and differs from that of its grid_distortion")
    if not draw_both(transform, shape):
        if inner is not transform and not releases.SKIPPED_DISTORTION_KEEPS_OTHER_KEYS:
            for key in [key for key in sample.values if key not in images]:
                apply_to_value(lambda value: convert_to_tensor(value, track_meta=get_track_meta()), sample, key)
        return
    cell_counts, steps = ensure_tuple_rep(inner.num_cells, len(shape)), []
    for axis, (length, count) in enumerate(zip(shape, cell_counts, strict=True)):
        # Each cell is stretched by its own factor. The first that would pass the end reaches to it instead.
        width, places, low = length // count, np.zeros(length), 0.0
        for cell, stretch in enumerate(inner.distort_steps[axis]):
            span = places[cell * width : (cell + 1) * width]
            high = low + width * stretch if len(span) == width else length
            span[:], low = np.linspace(low, high, len(span)), high
        steps.append(np.outer(np.eye(len(shape))[axis], places - (length - 1) / 2))
    for image, mode, padding in with_modes(transform, images):
        sample_grid(image, steps, mode, padding)


def _about_centers(matrix: np.ndarray, shape: Sequence[int], size: Sequence[int]) -> np.ndarray:
    """From output indices to input indices, for a matrix that maps the output's centre to the input's."""
    rank, result = len(shape), regrid.spatial_affine(matrix, len(shape))
    result[:rank, -1] += _center(*shape) - result[:rank, :rank] @ _center(*size)
    return result


@functools.lru_cache(256)
def _center(*shape: int) -> np.ndarray:
    return (np.array(shape) - 1) / 2


def _each(option: Any) -> Sequence[Any]:
    """A dictionary transform's option has an entry for each key, and an array transform's is that entry."""
    return option if isinstance(option, (tuple, list)) else (option,)


def _exists(device: Any) -> bool:
    return str(device) == "cpu" or (str(device).startswith("cuda") and torch.cuda.is_available())


def _is_fixed(limits: Any) -> bool:
    return isinstance(limits, (tuple, list)) and len(limits) == 2 and limits[0] == limits[1] != 0
