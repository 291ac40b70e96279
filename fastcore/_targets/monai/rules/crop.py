"""Crops whose place does not depend on the voxels."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from monai import transforms as T
from monai.utils import ImageMetaKey, ensure_tuple_rep

from fastcore._compat.transforms import drawn_size, drawn_slices
from fastcore._lazy.image import LazyImage
from fastcore._targets.monai.rules.forms import array_form, common_shape
from fastcore._targets.monai.rules.registry import Images, UnsupportedSample, rule
from fastcore._targets.monai.sample import Sample

PATCH_INDEX = ImageMetaKey.PATCH_INDEX


def _unsupported_box(transform: Any) -> str | None:
    return "it reads its box from the sample" if transform.requires_current_data else None


@rule(T.SpatialCrop, T.SpatialCropd, unsupported_options=_unsupported_box)
@rule(T.CenterSpatialCrop, T.CenterSpatialCropd, T.CenterScaleCrop, T.CenterScaleCropd)
def fixed_crop(transform: Any, images: Images, sample: Sample) -> None:
    cropper = array_form(transform)
    for image in images.values():
        crop_to_slices(cropper, image, _fixed_slices(cropper, image.spatial_shape))


@rule(T.RandSpatialCrop, T.RandSpatialCropd, T.RandScaleCrop, T.RandScaleCropd)
def rand_spatial_crop(transform: Any, images: Images, sample: Sample) -> None:
    cropper = array_form(transform)
    slices = _draw_slices(cropper, common_shape(images))
    for image in images.values():
        crop_to_slices(cropper, image, slices)


@rule(T.RandSpatialCropSamples, T.RandSpatialCropSamplesd)
def rand_spatial_crop_samples(transform: Any, images: Images, sample: Sample) -> list[Sample]:
    shape, sampler = common_shape(images), array_form(transform)
    if sampler is not transform:
        transform.randomize()
        sampler.set_random_state(seed=int(transform.sub_seed))
    pieces = [piece_of(sample, images) for _ in range(sampler.num_samples)]
    for index, piece in enumerate(pieces):
        slices = _draw_slices(sampler.cropper, shape)
        for key in images:
            image = piece.values[key]
            crop_to_slices(sampler.cropper, image, slices)
            image.metadata.update({PATCH_INDEX: index})
            image.metadata.wrap_record(sampler, shape)
    return pieces


def piece_of(sample: Sample, images: Images) -> Sample:
    """The sample for one of several crops. MONAI makes a deep copy of each value that it does not crop."""
    piece = sample.copy()
    for key, value in piece.values.items():
        if type(value) is LazyImage and key not in images:
            value.metadata = value.metadata.private_copy()
    return piece


def crop_to_slices(cropper: Any, image: LazyImage, slices: Sequence[slice], name: str | None = None) -> None:
    """As MONAI's `Crop`, with its record. For `name`, see `Metadata.push_record`."""
    shape = image.spatial_shape
    slices = [*slices, slice(None), slice(None), slice(None)]
    bounds = [along.indices(length)[:2] for along, length in zip(slices, shape, strict=False)]
    # For a slice that starts before the image, MONAI moves the affine further than the voxels.
    if any(a >= b or (s.start or 0) < -n for (a, b), s, n in zip(bounds, slices, shape, strict=False)):
        raise UnsupportedSample("the crop is empty, or starts before the image")
    crop_to_box(cropper, image, [start for start, _ in bounds], [stop - start for start, stop in bounds], name)


def crop_to_box(cropper: Any, image: LazyImage, starts: list[int], sizes: list[int], name: str | None = None) -> None:
    """The same for a box that lies inside the image."""
    if image.metadata.is_tracked:
        shape = image.spatial_shape
        margins = [m for start, size, n in zip(starts, sizes, shape, strict=True) for m in (start, n - start - size)]
        image.metadata.push_record(cropper, shape, {"cropped": margins}, name)
        image.metadata.translate(starts)
    image.crop(starts, sizes)


def _fixed_slices(cropper: Any, shape: Sequence[int]) -> Sequence[slice]:
    if type(cropper) is T.CenterScaleCrop:
        scales = ensure_tuple_rep(cropper.roi_scale, len(shape))
        cropper = T.CenterSpatialCrop([math.ceil(scale * length) for scale, length in zip(scales, shape, strict=True)])
    return cropper.slices if type(cropper) is T.SpatialCrop else cropper.compute_slices(shape)


def _draw_slices(cropper: Any, shape: Sequence[int]) -> Sequence[slice]:
    cropper.randomize(shape)
    if cropper.random_center:
        return drawn_slices(cropper)
    return T.CenterSpatialCrop(drawn_size(cropper)).compute_slices(shape)
