"""Changes of dtype, device or Python type. A value that is no image goes through MONAI's own converter."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from monai import transforms as T
from monai.data import get_track_meta
from torch import Tensor

from fastcore._lazy.executor import read_values
from fastcore._lazy.image import LazyImage
from fastcore._ops.gather.spec import OUTPUTS
from fastcore._targets.monai.metadata import Metadata
from fastcore._targets.monai.rules import dtypes
from fastcore._targets.monai.rules.forms import apply_to_value, array_form, present_keys
from fastcore._targets.monai.rules.registry import Images, rule
from fastcore._targets.monai.sample import ARRAY, Sample, materialize_keys


@rule(T.EnsureType, T.EnsureTyped, T.CastToType, T.CastToTyped, takes_images=False)
def change_type(transform: Any, images: Images, sample: Sample) -> None:
    converter, keys = array_form(transform), present_keys(transform, sample)
    own_dtypes = {ARRAY: None} if converter is transform else dict(zip(transform.keys, transform.dtype, strict=True))
    for key in keys:
        dtype = converter.dtype if own_dtypes[key] is None else own_dtypes[key]
        if type(converter) is T.CastToType:
            is_converted = _keeping_kind(sample, key, dtype, None)
        elif converter.data_type == "tensor":
            is_converted = _to_tensor(sample, key, dtype, converter.device, converter.track_meta)
        else:
            is_converted = _to_numpy(sample, key, dtype)
        if not is_converted:
            apply_to_value(converter, sample, key, own_dtypes[key])


@rule(T.ToTensor, T.ToTensord, takes_images=False)
def to_tensor(transform: Any, images: Images, sample: Sample) -> None:
    converter = array_form(transform)
    for key in present_keys(transform, sample):
        if image := _to_tensor(sample, key, converter.dtype, converter.device, converter.track_meta):
            image.metadata.clear_records()  # as MONAI's does
        else:
            apply_to_value(converter, sample, key)
        if converter is not transform and image and image.metadata.is_tracked:
            image.metadata.push_record(transform, image.spatial_shape)
        elif converter is not transform and get_track_meta():
            materialize_keys([sample], [key, transform.trace_key(key)])
            transform.push_transform(sample.values, key)


@rule(T.ToNumpy, T.ToNumpyd, takes_images=False)
def to_numpy(transform: Any, images: Images, sample: Sample) -> None:
    converter = array_form(transform)
    for key in present_keys(transform, sample):
        if not _to_numpy(sample, key, converter.dtype):
            apply_to_value(converter, sample, key)


@rule(T.ToDevice, T.ToDeviced, takes_images=False)
def to_device(transform: Any, images: Images, sample: Sample) -> None:
    converter = array_form(transform)
    is_usual = all(name == "non_blocking" and type(value) is bool for name, value in converter.kwargs.items())
    for key in present_keys(transform, sample):
        is_tensor = is_usual and (image := sample.image(key)) and image.metadata.kind is not np.ndarray
        if not (is_tensor and _keeping_kind(sample, key, None, converter.device, **converter.kwargs)):
            apply_to_value(converter, sample, key)


def _keeping_kind(sample: Sample, key: Any, dtype: Any, device: Any, non_blocking: bool = False) -> LazyImage | None:
    if (image := sample.image(key)) and image.metadata.kind is np.ndarray:
        return _to_numpy(sample, key, dtype)
    return image and _to_tensor(sample, key, dtype, device, image.metadata.is_tracked, non_blocking)


def _to_tensor(
    sample: Sample, key: Any, dtype: Any, device: Any, tracked: bool, non_blocking: bool = False
) -> LazyImage | None:
    """The converted image, or None if MONAI's code must do it."""
    image = sample.image(key)
    if not image or (tracked and not get_track_meta()) or (dtype := dtypes.of(dtype, image.dtype)) not in OUTPUTS:
        return None
    if device is not None and (device := torch.empty(0, device=device).device) != image.device:
        if not sample.backends[device]:
            return None
        # It moves in the narrow dtype. The host must wait for a download, which later steps may read at once.
        moved = read_values(image).to(device, non_blocking=non_blocking and device.type != "cpu")
        image = sample.values[key] = LazyImage(moved, image.dtype, image.metadata, sample.backends[device], True)
    if tracked != image.metadata.is_tracked or image.metadata.kind is np.ndarray:
        image.metadata = Metadata.default(tracked, image.ndim)
    image.cast(dtype)
    return image


def _to_numpy(sample: Sample, key: Any, dtype: Any) -> LazyImage | None:
    image = sample.image(key)
    if not image or image.device.type != "cpu" or (dtype := dtypes.of(dtype, image.dtype)) not in OUTPUTS:
        return None
    if torch.bfloat16 in (dtype, image.dtype):
        return None
    if isinstance(image.source, Tensor) and not image.source.is_contiguous():
        image.is_borrowed = True  # MONAI makes it contiguous
    image.metadata = Metadata(np.ndarray, {}, False)
    image.cast(dtype)
    return image
