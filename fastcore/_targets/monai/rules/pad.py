"""Padding, alone and after a crop."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from monai import transforms as T
from monai.transforms.utils import compute_divisible_spatial_size, is_positive
from monai.utils import TraceKeys, ensure_tuple_rep

from fastcore._lazy import executor
from fastcore._lazy.image import LazyImage
from fastcore._targets.monai.rules.crop import crop_to_slices
from fastcore._targets.monai.rules.registry import (
    Images,
    UnsupportedSample,
    convert_to_tensor,
    first_image,
    rule,
    with_options,
)
from fastcore._targets.monai.sample import Sample

# The modes that copy voxels from inside the image, by MONAI's name and by NumPy's.
_COPYING_MODES = {"edge": "edge", "replicate": "edge", "reflect": "reflect", "symmetric": "symmetric"}
_COPYING_MODES |= {"wrap": "wrap", "circular": "wrap"}


@rule(T.SpatialPad, T.SpatialPadd, T.BorderPad, T.BorderPadd, T.DivisiblePad, T.DivisiblePadd)
def pad(transform: Any, images: Images, sample: Sample) -> None:
    padder = getattr(transform, "padder", transform)
    for image, mode in _with_modes(transform, images):
        _pad(padder, image, padder.to_pad or padder.compute_pad_width(image.spatial_shape), mode)


@rule(T.ResizeWithPadOrCrop, T.ResizeWithPadOrCropd)
def resize_with_pad_or_crop(transform: Any, images: Images, sample: Sample) -> None:
    resizer = transform if isinstance(transform, T.ResizeWithPadOrCrop) else transform.padder
    for image, mode in _with_modes(transform, images):
        shape, metadata = image.spatial_shape, image.metadata
        crop_to_slices(resizer.cropper, image, resizer.cropper.compute_slices(shape))
        _pad(resizer.padder, image, resizer.padder.compute_pad_width(image.spatial_shape), mode)
        if metadata.is_tracked:
            metadata.push_record(
                resizer, shape, {"pad_info": metadata.pop_record(), "crop_info": metadata.pop_record()}
            )


@rule(
    T.CropForeground,
    T.CropForegroundd,
    unsupported_options=lambda t: "return_coords=True" if getattr(t, "cropper", t).return_coords else None,
    converts_to_tensor=False,  # `select_fn` is given the image as it came
)
def crop_foreground(transform: Any, images: Images, sample: Sample) -> None:
    cropper = getattr(transform, "cropper", transform)
    source = first_image(images) if cropper is transform else sample.image(transform.source_key)
    if source is None or any(image.ndim != source.ndim for image in images.values()):
        raise UnsupportedSample("its source is not an image with as many axes as its keys")
    starts, stops = _foreground_box(cropper, source)
    slices = cropper.compute_slices(roi_start=starts, roi_end=stops)
    for image, mode in _with_modes(transform, images):
        convert_to_tensor(image)
        bounds = zip(starts.tolist(), stops.tolist(), image.spatial_shape, strict=True)
        widths = ((0, 0), *((max(-start, 0), max(stop - length, 0)) for start, stop, length in bounds))
        crop_to_slices(cropper, image, slices)
        _pad(cropper.padder, image, widths, mode)
        if image.metadata.is_tracked:
            pad_record = image.metadata.pop_record()
            image.metadata.records[-1][TraceKeys.EXTRA_INFO]["pad_info"] = pad_record
    if cropper is not transform:
        for key, corner in ((transform.start_coord_key, starts), (transform.end_coord_key, stops)):
            if key is not None:
                sample.set(key, corner)


def _with_modes(transform: Any, images: Images) -> Any:
    """Each image with its key's mode. None stands for the padder's own."""
    is_dictionary = isinstance(transform, T.MapTransform)
    return with_options(transform, images, transform.mode) if is_dictionary else [(first_image(images), None)]


def _foreground_box(cropper: Any, source: LazyImage) -> tuple[np.ndarray, np.ndarray]:
    """As `CropForeground.compute_bounding_box`."""
    rank = source.ndim - 1
    margins = ensure_tuple_rep(cropper.margin, rank)
    is_usual = cropper.select_fn is is_positive and cropper.channel_indices is None
    if not is_usual or not all(type(margin) is int and margin >= 0 for margin in margins):
        return cropper.compute_bounding_box(executor.materialize([source.copy()])[0])
    if (box := executor.foreground_box(source)) is None:
        raise UnsupportedSample("its source has no foreground")
    starts, stops = np.subtract(box[0], margins), np.add(box[1], margins)
    if cropper.allow_smaller:
        starts, stops = np.maximum(starts, 0), np.minimum(stops, source.spatial_shape)
    if stops.max() > np.iinfo(np.int16).max:
        raise UnsupportedSample("its box does not fit MONAI's 16-bit coordinates")
    sizes = np.array(compute_divisible_spatial_size((stops - starts).tolist(), cropper.k_divisible))
    starts -= (sizes - (stops - starts)) // 2
    return starts, starts + sizes


def _pad(padder: Any, image: LazyImage, widths: Sequence[tuple[int, int]], mode: Any) -> None:
    """As MONAI's `Pad`, with its record. `widths` begins with the channel axis."""
    mode, shape, spatial_widths = padder.mode if mode is None else mode, image.spatial_shape, widths[1:]
    if (
        len(widths) != image.ndim
        or any(widths[0])
        or not all(type(w) is int and w >= 0 for pair in widths for w in pair)
    ):
        raise UnsupportedSample("its widths are not one pair for each spatial axis")
    if any(before or after for before, after in spatial_widths):
        if mode == "constant":
            image.pad(spatial_widths, _constant(padder.kwargs, image.dtype))
        elif mode in _COPYING_MODES and not padder.kwargs:
            numpy_mode = _COPYING_MODES[mode]
            image.look_up([_indices(n, *pair, numpy_mode) for n, pair in zip(shape, spatial_widths, strict=True)])
        else:
            raise UnsupportedSample(f"it uses mode {mode}{' with options' * bool(padder.kwargs)}")
    image.metadata.push_record(padder, shape, {"padded": widths, "mode": f"{mode}"})
    image.metadata.translate([-before for before, _ in spatial_widths])


def _constant(options: dict[str, Any], dtype: torch.dtype) -> float:
    """The value to pad with."""
    if not options:
        return 0.0
    (name, value), *others = options.items()
    if others or name not in ("value", "constant_values") or not isinstance(value, (int, float)):
        raise UnsupportedSample("its constant is not one number")
    is_exact = float(torch.tensor(value, dtype=torch.float64).float().to(dtype)) == value
    if not is_exact and not (dtype == torch.float32 and abs(value) < torch.finfo(dtype).max):
        raise UnsupportedSample("its constant does not fit the image's dtype")
    return float(value)


@functools.lru_cache(maxsize=256)
def _indices(length: int, before: int, after: int, mode: Any) -> np.ndarray | None:
    if mode in ("reflect", "wrap") and max(before, after) >= length:
        raise UnsupportedSample("it pads by more than the image's size")  # torch refuses, where NumPy repeats
    return np.pad(np.arange(length), (before, after), mode) if before or after else None
