"""Changes of dtype, device or Python type. A value that is no image goes through MONAI's own converter."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from monai import transforms as T
from monai.data import get_track_meta
from monai.utils import get_equivalent_dtype
from torch import Tensor

from fastcore._lazy.executor import read_values
from fastcore._lazy.image import LazyImage
from fastcore._ops.gather.spec import OUTPUTS
from fastcore._targets.monai.metadata import Metadata
from fastcore._targets.monai.rules.registry import Images, apply_to_value, present_keys, rule
from fastcore._targets.monai.sample import ARRAY, Sample, materialize_keys


@rule(T.EnsureType, T.EnsureTyped, takes_images=False)
def ensure_type(transform: Any, images: Images, sample: Sample) -> None:
    converter = getattr(transform, "converter", transform)
    for key, own_dtype in _with_dtypes(transform, sample):
        dtype = converter.dtype if own_dtype is None else own_dtype
        if converter.data_type == "tensor":
            is_converted = _to_tensor(sample, key, dtype, converter.device, converter.track_meta)
        else:
            is_converted = _to_numpy(sample, key, dtype)
        if not is_converted:
            apply_to_value(converter, sample, key, own_dtype)


@rule(T.ToTensor, T.ToTensord, takes_images=False)
def to_tensor(transform: Any, images: Images, sample: Sample) -> None:
    converter = getattr(transform, "converter", transform)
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
    converter = getattr(transform, "converter", transform)
    for key in present_keys(transform, sample):
        if not _to_numpy(sample, key, converter.dtype):
            apply_to_value(converter, sample, key)


@rule(T.CastToType, T.CastToTyped, takes_images=False)
def cast_to_type(transform: Any, images: Images, sample: Sample) -> None:
    converter = getattr(transform, "converter", transform)
    for key, own_dtype in _with_dtypes(transform, sample):
        image, dtype = sample.image(key), own_dtype or converter.dtype
        if image and image.metadata.kind is np.ndarray:
            image = _to_numpy(sample, key, dtype)
        elif image:
            image = _to_tensor(sample, key, dtype, None, image.metadata.is_tracked)
        if not image:
            apply_to_value(converter, sample, key, own_dtype)


@rule(T.ToDevice, T.ToDeviced, takes_images=False)
def to_device(transform: Any, images: Images, sample: Sample) -> None:
    converter = getattr(transform, "converter", transform)
    for key in present_keys(transform, sample):
        image = sample.image(key) if converter.kwargs.keys() <= {"non_blocking"} else None
        is_tensor = image and image.metadata.kind is not np.ndarray
        if not (image and is_tensor and _to_tensor(sample, key, None, converter.device, image.metadata.is_tracked)):
            apply_to_value(converter, sample, key)


def _with_dtypes(transform: Any, sample: Sample) -> list[tuple[Any, Any]]:
    """Each key with the dtype that a dictionary transform has for it."""
    keys = present_keys(transform, sample)
    if ARRAY in sample.values:
        return [(keys[0], None)]
    return [(key, dtype) for key, dtype in zip(transform.keys, transform.dtype, strict=True) if key in keys]


def _to_tensor(sample: Sample, key: Any, dtype: Any, device: Any, tracked: bool) -> LazyImage | None:
    """The converted image, or None if MONAI's code must do it."""
    image = sample.image(key)
    if not image or (tracked and not get_track_meta()) or not (dtype := _torch_dtype(dtype, image)):
        return None
    if device is not None and (device := torch.empty(0, device=device).device) != image.device:
        if not sample.backends[device]:
            return None
        moved = read_values(image).to(device)  # in the narrow dtype
        image = sample.values[key] = LazyImage(moved, image.dtype, image.metadata, sample.backends[device], True)
    if tracked != image.metadata.is_tracked or image.metadata.kind is np.ndarray:
        image.metadata = Metadata.default(tracked, image.ndim)
    image.cast(dtype)
    return image


def _to_numpy(sample: Sample, key: Any, dtype: Any) -> LazyImage | None:
    image = sample.image(key)
    if not image or image.device.type != "cpu" or not (dtype := _torch_dtype(dtype, image)):
        return None
    if torch.bfloat16 in (dtype, image.dtype):
        return None
    if isinstance(image.source, Tensor) and not image.source.is_contiguous():
        image.is_borrowed = True  # MONAI makes it contiguous
    image.metadata = Metadata(np.ndarray, {}, False)
    image.cast(dtype)
    return image


def _torch_dtype(dtype: Any, image: LazyImage) -> torch.dtype | None:
    """None for a dtype that the gather cannot write."""
    try:
        dtype = image.dtype if dtype is None else get_equivalent_dtype(dtype, Tensor)
    except (TypeError, ValueError):
        return None
    return dtype if dtype in OUTPUTS else None
