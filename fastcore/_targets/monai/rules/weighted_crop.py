"""Crops that are centred at random by a map of weights."""

from __future__ import annotations

from typing import Any

from monai import transforms as T
from monai.utils import fall_back_tuple

from fastcore._lazy import executor
from fastcore._targets.monai.rules.label_crop import crop_around_centers
from fastcore._targets.monai.rules.registry import (
    Images,
    UnsupportedSample,
    common_spatial_shape,
    convert_to_tensor,
    rule,
)
from fastcore._targets.monai.sample import Sample, lazy_image


@rule(T.RandWeightedCrop, T.RandWeightedCropd, converts_to_tensor=False)  # the centres take the weights' type
def rand_weighted_crop(transform: Any, images: Images, sample: Sample) -> list[Sample]:
    cropper, shape = getattr(transform, "cropper", transform), common_spatial_shape(images)
    is_own = cropper is transform
    weights = lazy_image(cropper.weight_map, True, sample.backends) if is_own else sample.image(transform.w_key)
    if weights is None or weights.spatial_shape != shape:
        raise UnsupportedSample("its weight map is not an image of the same size")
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
    return crop_around_centers(cropper, images, sample)
