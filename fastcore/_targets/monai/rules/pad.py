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
from fastcore._targets.monai.rules.forms import apply_to_value, array_form, convert_to_tensor, first_image, with_options
from fastcore._targets.monai.rules.registry import Images, UnsupportedSample, rule
from fastcore._targets.monai.sample import Sample

Widths = Sequence[tuple[int, int]]  # before and after each axis, from the channels on

# The modes that copy voxels from inside the image, by MONAI's name and by NumPy's.
_COPYING_MODES = {"edge": "edge", "replicate": "edge", "reflect": "reflect", "symmetric": "symmetric"}
_COPYING_MODES |= {"wrap": "wrap", "circular": "wrap"}


@rule(T.SpatialPad, T.SpatialPadd, T.BorderPad, T.BorderPadd, T.DivisiblePad, T.DivisiblePadd)
def pad(transform: Any, images: Images, sample: Sample) -> None:
    padder = array_form(transform)
    for image, mode in with_options(transform, images, padder, "mode"):
        pad_by(padder, image, _widths(padder, image), mode)


@rule(T.ResizeWithPadOrCrop, T.ResizeWithPadOrCropd)
def resize_with_pad_or_crop(transform: Any, images: Images, sample: Sample) -> None:
    resizer = array_form(transform)
    for image, mode in with_options(transform, images, resizer.padder, "mode"):
        shape = image.spatial_shape
        crop_to_slices(resizer.cropper, image, resizer.cropper.compute_slices(shape))
        pad_by(resizer.padder, image, _widths(resizer.padder, image), mode)
        join_crop_and_pad(resizer, image, shape)


def _unsupported_coords(transform: Any) -> str | None:
    return "it has return_coords=True" if array_form(transform).return_coords else None


@rule(T.CropForeground, T.CropForegroundd, unsupported_options=_unsupported_coords, converts_to_tensor=False)
def crop_foreground(transform: Any, images: Images, sample: Sample) -> None:
    """`select_fn` is given the source as it came, and is called once."""
    cropper = array_form(transform)
    source = first_image(images) if cropper is transform else sample.image(transform.source_key)
    if source is None or any(image.ndim != source.ndim for image in images.values()):
        raise UnsupportedSample("its source_key is not an image with as many axes as its keys")
    starts, stops = _foreground_box(cropper, source)
    slices = cropper.compute_slices(roi_start=starts, roi_end=stops)
    for key, (image, mode) in zip(images, with_options(transform, images, cropper.padder, "mode"), strict=True):
        bounds = zip(starts.tolist(), stops.tolist(), image.spatial_shape, strict=True)
        widths = ((0, 0), *((max(-start, 0), max(stop - length, 0)) for start, stop, length in bounds))
        before = None if cropper.select_fn is is_positive else image.snapshot()
        try:
            convert_to_tensor(image)
            crop_to_slices(cropper, image, slices)
            pad_by(cropper.padder, image, widths, mode)
        except UnsupportedSample:
            if before is None:
                raise
            sample.values[key] = before
            apply_to_value(cropper.crop_pad, sample, key, starts, stops, mode)
            continue
        if image.metadata.is_tracked:
            pad_record = image.metadata.pop_record()
            image.metadata.records[-1][TraceKeys.EXTRA_INFO]["pad_info"] = pad_record
    if cropper is not transform:
        for key, corner in ((transform.start_coord_key, starts), (transform.end_coord_key, stops)):
            if key is not None:
                sample.set(key, corner)


def _widths(padder: Any, image: LazyImage) -> Widths:
    return padder.compute_pad_width(image.spatial_shape) if padder.to_pad is None else padder.to_pad


def _foreground_box(cropper: Any, source: LazyImage) -> tuple[np.ndarray, np.ndarray]:
    """As `CropForeground.compute_bounding_box`."""
    rank = source.ndim - 1
    margins = ensure_tuple_rep(cropper.margin, rank)
    is_usual = cropper.select_fn is is_positive and cropper.channel_indices is None
    if not is_usual or not all(type(margin) is int and margin >= 0 for margin in margins):
        if source.device.type != "cpu":
            raise UnsupportedSample("on a GPU, a select_fn of your own or channel_indices would cost a copy")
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


def pad_by(padder: Any, image: LazyImage, widths: Widths, mode: Any, name: str | None = None) -> None:
    """As MONAI's `Pad`, with its record. For `name`, see `Metadata.push_record`."""
    shape, spatial_widths = image.spatial_shape, widths[1:]
    are_counts = all(type(width) is int and width >= 0 for pair in widths for width in pair)
    if len(widths) != image.ndim or any(widths[0]) or not are_counts:
        raise UnsupportedSample("its widths are not one pair of integers from 0 up for each spatial axis")
    if any(before or after for before, after in spatial_widths):
        if isinstance(filling := fill_of(mode, padder.kwargs, image.dtype), float):
            image.pad(spatial_widths, filling)
        else:
            image.look_up([_indices(n, *pair, filling) for n, pair in zip(shape, spatial_widths, strict=True)])
    image.metadata.push_record(padder, shape, {"padded": widths, "mode": f"{mode}"}, name)
    image.metadata.translate([-before for before, _ in spatial_widths])


def join_crop_and_pad(resizer: Any, image: LazyImage, shape: tuple[int, ...], name: str | None = None) -> None:
    """Make one record of the last two, as `ResizeWithPadOrCrop` does."""
    if (metadata := image.metadata).is_tracked:
        extra_info = {"pad_info": metadata.pop_record(), "crop_info": metadata.pop_record()}
        metadata.push_record(resizer, shape, extra_info, name)


def fill_of(mode: Any, options: dict[str, Any], dtype: torch.dtype) -> float | str:
    """The value to pad with, or NumPy's name of a mode that copies voxels."""
    if mode in _COPYING_MODES and not options:
        return _COPYING_MODES[mode]
    if mode != "constant":
        raise UnsupportedSample(f"its padding mode is {mode}{', with options' * bool(options)}")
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
