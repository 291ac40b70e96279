"""Transforms that read the affine: a new orientation, a new spacing, or another image's grid."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from monai import transforms as T
from monai.data import get_track_meta
from monai.data.utils import AFFINE_TOL, compute_shape_offset, is_supported_format, zoom_affine
from monai.utils import ImageMetaKey, MetaKeys, SpaceKeys, optional_import

from fastcore._compat import releases
from fastcore._compat.meta_tensor import META
from fastcore._lazy.compact import private_copy
from fastcore._lazy.image import LazyImage
from fastcore._targets.monai.rules import dtypes
from fastcore._targets.monai.rules.forms import array_form, common_rank, with_options
from fastcore._targets.monai.rules.registry import SAMPLER, Images, UnsupportedSample, rule
from fastcore._targets.monai.rules.regrid import Sampling, regrid, spatial_affine
from fastcore._targets.monai.sample import Sample

orientations, _ = optional_import("nibabel.orientations")  # as in MONAI, only Orientation needs it

_LPS_LABELS = (("R", "L"), ("A", "P"), ("I", "S"))
_SAMPLING = ("mode", "padding_mode", "align_corners", "dtype")
_FILENAME = ImageMetaKey.FILENAME_OR_OBJ


@rule(T.Orientation, T.Orientationd, converts_to_tensor=False)
def orientation(transform: Any, images: Images, sample: Sample) -> None:
    orienter = array_form(transform)
    for image in images.values():
        affine = _affine(image)
        image.metadata.push_record(orienter, image.spatial_shape, {"original_affine": affine})
        target = () if orienter.as_closest_canonical else (tuple(orienter.axcodes), axis_labels(orienter, image))
        reorient(image, affine, *target)


def _unsupported_spacing(transform: Any) -> str | None:
    return "it recomputes the affine" if array_form(transform).recompute_affine else None


@rule(T.Spacing, T.Spacingd, unsupported_options=_unsupported_spacing, converts_to_tensor=False, relies_on=SAMPLER)
def spacing(transform: Any, images: Images, sample: Sample) -> None:
    spacer, rank, first = array_form(transform), common_rank(*images.values()), None
    extents = with_options(transform, images, spacer, "scale_extent")
    samplings = with_options(transform, images, spacer.sp_resample, *_SAMPLING)
    for (image, scale_extent), (_, mode, padding, align_corners, dtype) in zip(extents, samplings, strict=True):
        if scale_extent and not align_corners and spacer is not transform:
            raise UnsupportedSample("MONAI warns of scale_extent without align_corners")
        shape, source = image.spatial_shape, spatial_affine(_affine(image), rank)
        target, size = _target_grid(spacer, source, shape, scale_extent)
        if first is None:
            first = shape, source, size
        elif transform.ensure_same_shape and shape == first[0] and size != first[2]:
            size = first[2] if np.allclose(_spacings(first[1]), _spacings(source), atol=1e-3) else size
        _resample(spacer.sp_resample, image, source, target, size, (mode, padding, align_corners, dtype))
    if releases.SPACING_UPDATES_META_DICTS:
        _update_meta_dicts(images, sample)


@rule(T.ResampleToMatchd, converts_to_tensor=False, relies_on=SAMPLER)
def resample_to_matchd(transform: Any, images: Images, sample: Sample) -> None:
    model = None if transform.key_dst in images else sample.image(transform.key_dst)
    if model is None or any(image.ndim != model.ndim for image in images.values()):
        raise UnsupportedSample("its key_dst is one of its keys, or is not an image with as many axes")
    target = spatial_affine(_affine(model), model.ndim - 1)
    for image, *options in with_options(transform, images, transform.resampler, *_SAMPLING):
        source, metadata = spatial_affine(_affine(image), image.ndim - 1), image.metadata
        _resample(transform.resampler, image, source, target, model.spatial_shape, options)
        name = metadata.entry(_FILENAME, "resample_to_match_source")
        metadata.replace(model.metadata.final_attributes()[META] | {_FILENAME: name}, metadata.applied_operations())


def axis_labels(orienter: Any, image: LazyImage) -> Any:
    """The letters for the two ends of each world axis. None means nibabel's."""
    if orienter.labels is not None:
        return tuple(map(tuple, orienter.labels))
    space = image.metadata.entry(MetaKeys.SPACE, SpaceKeys.RAS)
    return _LPS_LABELS if SpaceKeys(space) == SpaceKeys.LPS else None


def reorient(image: LazyImage, affine: np.ndarray, axcodes: tuple[str, ...] | None = None, labels: Any = None) -> None:
    """Flip and permute an image with that affine towards `axcodes`, or towards the closest canonical axes."""
    shape, rank = image.spatial_shape, image.ndim - 1
    if axcodes is not None and len(axcodes) != rank:
        raise UnsupportedSample(f"it needs one axis code for each of {rank} spatial axes, and has {len(axcodes)}")
    directions = affine[:rank, :rank].astype(np.float64).tobytes()
    moves, order = _moves(directions, rank, axcodes, labels)
    matrix = np.zeros((rank + 1, rank + 1))
    matrix[rank, rank] = 1
    for axis, (destination, sign) in enumerate(moves):
        matrix[axis, destination] = sign
        if sign < 0:
            matrix[axis, rank] = shape[axis] - 1
            image.flip(axis)
    if order != sorted(order):
        image.permute(order)
    image.metadata.multiply_affine(matrix)


@functools.lru_cache(256)
def _moves(directions: bytes, rank: int, axcodes: Any, labels: Any) -> tuple[list[list[int]], list[int]]:
    """Each old axis's new place and sign, and each new axis's old place."""
    affine = np.eye(rank + 1)
    affine[:rank, :rank] = np.frombuffer(directions).reshape(rank, rank)
    moves = orientations.io_orientation(affine)
    if np.isnan(moves).any():
        raise UnsupportedSample("an affine is singular")
    if axcodes is not None:
        moves = orientations.ornt_transform(moves, orientations.axcodes2ornt(axcodes, labels=labels))
    return moves.astype(int).tolist(), np.argsort(moves[:, 0]).tolist()


def _affine(image: LazyImage) -> np.ndarray:
    if not (image.metadata.is_tracked and get_track_meta()):
        raise UnsupportedSample("an image has no affine: it is not a MetaTensor, or metadata is not tracked")
    return image.metadata.affine().numpy().copy()


def _spacings(affine: np.ndarray) -> np.ndarray:
    return np.sqrt(np.square(affine[:-1, :-1]).sum(0))


def _target_grid(
    spacer: Any, source: np.ndarray, shape: tuple[int, ...], scale_extent: bool
) -> tuple[np.ndarray, tuple[int, ...]]:
    """The affine and the spatial shape that a `Spacing` gives."""
    pixdim, least, most = spacer.pixdim.tolist(), spacer.min_pixdim.tolist(), spacer.max_pixdim.tolist()
    chosen = []
    for axis, present in enumerate(_spacings(source).tolist()):
        wanted = pixdim[min(axis, len(pixdim) - 1)]
        # An absent bound is NaN, which `min` and `max` pass over when it comes second.
        low, high = min([wanted, *least[axis : axis + 1]]), max([wanted, *most[axis : axis + 1]])
        chosen.append(present if low - AFFINE_TOL <= present <= high + AFFINE_TOL else wanted)
    return _zoomed_grid(source.tobytes(), shape, tuple(chosen), bool(spacer.diagonal), bool(scale_extent))


@functools.lru_cache(256)
def _zoomed_grid(
    source_bytes: bytes, shape: tuple[int, ...], pixdim: tuple[float, ...], diagonal: bool, scale_extent: bool
) -> tuple[np.ndarray, tuple[int, ...]]:
    source = np.frombuffer(source_bytes).reshape(len(shape) + 1, -1).copy()
    if not np.isfinite(source).all() or np.linalg.det(source) == 0:
        raise UnsupportedSample("an affine is singular")
    target = zoom_affine(source, np.array(pixdim), diagonal)
    size, target[:-1, -1] = compute_shape_offset(shape, source, target, scale_extent)
    if size.min() < 1:
        raise UnsupportedSample("the result is empty")
    return target, tuple(size.tolist())


def _resample(
    resampler: Any, image: LazyImage, source: np.ndarray, target: np.ndarray, size: tuple[int, ...], options: Any
) -> None:
    """As a `SpatialResample`, with its record. The options are those in `_SAMPLING`."""
    mode, padding, align_corners, dtype = options
    how = Sampling.of(mode, padding, align_corners, dtypes.of(dtype, image.dtype))
    info = {"dtype": str(how.dtype)[6:], "mode": str(mode), "padding_mode": how.padding, "align_corners": align_corners}
    image.metadata.push_record(resampler, image.spatial_shape, info | {"src_affine": torch.from_numpy(source)})
    regrid(image, source, target, size, how)


def _update_meta_dicts(images: Images, sample: Sample) -> None:
    """`Spacingd` copies a NIfTI image's metadata into each dict whose key starts with the image's."""
    updates = {}
    for name, value in sample.values.items():
        if isinstance(name, str) and isinstance(value, Mapping):
            for key, image in images.items():
                filename = image.metadata.entry(_FILENAME, "") if name.startswith(f"{key}_") else ""
                if filename and is_supported_format(filename, ["nii", "nii.gz"]):
                    if type(value) is not dict:
                        raise UnsupportedSample("a metadata dictionary is not a plain dict")
                    updates[name] = value = private_copy(value | image.metadata.final_attributes()[META])
    for name, value in updates.items():
        sample.set(name, value)
