"""Crops that are centred at random on a label's voxels, or by a map of weights."""

from __future__ import annotations

from typing import Any

import numpy as np
from monai import transforms as T
from monai.utils import fall_back_tuple
from torch import Tensor

from fastcore._lazy import executor
from fastcore._lazy.compact import CompactArray
from fastcore._lazy.image import LazyImage
from fastcore._lazy.voxel_index import index_voxels
from fastcore._targets.monai.rules.crop import PATCH_INDEX, crop_to_box, piece_of
from fastcore._targets.monai.rules.forms import array_form, common_shape, convert_to_tensor, first_image
from fastcore._targets.monai.rules.registry import Images, UnsupportedSample, rule
from fastcore._targets.monai.sample import Sample, lazy_image
from fastcore._tree import as_plain_tensor, map_leaves

LABEL_CROPS = (T.RandCropByPosNegLabeld, T.RandCropByLabelClassesd)


@rule(*LABEL_CROPS)
def crop_by_label_key(transform: Any, images: Images, sample: Sample) -> list[Sample]:
    shape = common_shape(images)
    label, indices = candidate_centers(transform, sample, shape)
    for key in _index_keys(transform):
        sample.values.pop(key, None)
    return _draw_and_crop(transform.cropper, label, indices, images, sample)


@rule(T.RandCropByPosNegLabel, T.RandCropByLabelClasses)
def crop_by_own_label(transform: Any, images: Images, sample: Sample) -> list[Sample]:
    shape = common_shape(images)
    label = checked_guide(lazy_image(transform.label, True, sample.backends), shape)
    if (indices := _own_indices(transform)) is None:
        image = (
            None
            if transform.image is None
            else checked_guide(lazy_image(transform.image, True, sample.backends), shape)
        )
        indices = _find_indices(transform, label, image, label.metadata.kind is np.ndarray)
    return _draw_and_crop(transform, label, indices, images, sample)


@rule(T.RandWeightedCrop, T.RandWeightedCropd, converts_to_tensor=False)  # the centres take the weights' type
def rand_weighted_crop(transform: Any, images: Images, sample: Sample) -> list[Sample]:
    cropper, shape = array_form(transform), common_shape(images)
    is_own = cropper is transform
    given = lazy_image(cropper.weight_map, True, sample.backends) if is_own else sample.image(transform.w_key)
    weights = checked_guide(given, shape)
    # MONAI shifts negative weights in place, which changes the map itself where the possible centres are contiguous.
    sizes = fall_back_tuple(cropper.spatial_size, shape)
    if 1 in shape or sum(length > size + 1 for length, size in zip(shape, sizes, strict=True)) < 2:
        raise UnsupportedSample("its crops can move along one axis at most")
    executor.flush([weights])
    reader = weights.snapshot()
    reader.is_borrowed = False  # so that it is not copied just to be read
    cropper.randomize(executor.materialize([reader])[0])
    for image in images.values():
        convert_to_tensor(image)
    return _crop_around_centers(cropper, images, sample)


def candidate_centers(transform: Any, sample: Sample, shape: tuple[int, ...]) -> tuple[LazyImage, list[Any]]:
    """A dictionary crop's label, and its flat indices for each class: the user's, if they have given any."""
    cropper, label = transform.cropper, checked_guide(sample.image(transform.label_key), shape)
    if _own_indices(cropper) is not None:
        raise UnsupportedSample("its cropper holds indices")
    given = [sample.values.get(key) for key in _index_keys(transform)]
    if all(indices is not None for indices in given):
        return label, map_leaves(readable_indices, given if len(given) == 2 else given[0])
    image = checked_guide(sample.image(transform.image_key), shape) if transform.image_key in sample.values else None
    is_from_numpy = label.metadata.kind is np.ndarray or transform.label_key in sample.numpy_keys
    return label, _find_indices(cropper, label, image, is_from_numpy)


def checked_guide(guide: LazyImage | None, shape: tuple[int, ...]) -> LazyImage:
    if guide is None or guide.spatial_shape != shape:
        raise UnsupportedSample("the label, image or weight map that guides it is not an image of its keys' size")
    return guide


def _index_keys(transform: Any) -> list[Any]:
    is_by_class = isinstance(transform, T.RandCropByLabelClassesd)
    return [transform.indices_key] if is_by_class else [transform.fg_indices_key, transform.bg_indices_key]


def _own_indices(cropper: Any) -> Any:
    if isinstance(cropper, T.RandCropByLabelClasses):
        return cropper.indices
    indices = [cropper.fg_indices, cropper.bg_indices]
    return None if any(each is None for each in indices) else indices


def readable_indices(value: Any) -> Any:
    """Without a copy, since only a few of them are read."""
    if isinstance(value, CompactArray):
        value = value.values
    return as_plain_tensor(value).cpu().numpy() if isinstance(value, Tensor) else value


def _find_indices(cropper: Any, label: LazyImage, image: LazyImage | None, is_from_numpy: bool) -> list[Any]:
    classes = limit = None
    if isinstance(cropper, T.RandCropByLabelClasses):
        classes, limit = label.channels if label.channels > 1 else cropper.num_classes, cropper.max_samples_per_class
        if classes is None:
            raise UnsupportedSample("its label has one channel, so it needs num_classes")
    return index_voxels(label, image, cropper.image_threshold, classes, limit, is_from_numpy)


def _draw_and_crop(cropper: Any, label: Any, indices: Any, images: Images, sample: Sample) -> list[Sample]:
    if isinstance(cropper, T.RandCropByLabelClasses):
        cropper.randomize(label, indices)
    else:
        cropper.randomize(label, *indices)
    return _crop_around_centers(cropper, images, sample)


def _crop_around_centers(cropper: Any, images: Images, sample: Sample) -> list[Sample]:
    """One sample for each of the `centers` that the cropper has drawn."""
    shape, pieces = first_image(images).spatial_shape, []
    wanted = [int(length) for length in fall_back_tuple(cropper.spatial_size, shape)]
    for index, center in enumerate(cropper.centers):
        starts = [max(int(at) - length // 2, 0) for at, length in zip(center, wanted, strict=True)]
        sizes = [min(length, limit - start) for length, limit, start in zip(wanted, shape, starts, strict=True)]
        pieces.append(piece := piece_of(sample, images))
        for key in images:
            image = piece.values[key]
            crop_to_box(cropper, image, starts, sizes, "SpatialCrop")
            image.metadata.update({PATCH_INDEX: index, "crop_center": center})
            image.metadata.wrap_record(cropper, shape)
    return pieces
