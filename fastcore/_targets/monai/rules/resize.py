"""Resizing and zooming, as torch's `interpolate` does them."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from monai import transforms as T
from monai.utils import TraceKeys, ensure_tuple, ensure_tuple_rep, fall_back_tuple

from fastcore._compat.transforms import drawn_zoom
from fastcore._lazy import interpolation
from fastcore._lazy.image import LazyImage
from fastcore._targets.monai.rules import dtypes
from fastcore._targets.monai.rules.crop import crop_to_box
from fastcore._targets.monai.rules.forms import (
    array_form,
    common_rank,
    draw_both,
    first_image,
    with_options,
    wrap_records,
)
from fastcore._targets.monai.rules.pad import fill_of, join_crop_and_pad, pad_by
from fastcore._targets.monai.rules.registry import SMOOTHER, Images, UnsupportedSample, rule
from fastcore._targets.monai.rules.regrid import unsupported_alignment
from fastcore._targets.monai.sample import Sample

_LINEAR = ("linear", "bilinear", "trilinear")


class Interpolation(NamedTuple):
    """The options of `interpolate`, and the dtype in which it runs."""

    mode: Any
    align_corners: bool | None
    dtype: torch.dtype

    @classmethod
    def of(cls, image: LazyImage, mode: Any, align_corners: Any, dtype: Any) -> Interpolation:
        """From MONAI's options, if they can be reproduced for this image."""
        name, dtype = str(mode), dtypes.of(dtype, image.dtype)
        is_smooth = name in _LINEAR or (name == "bicubic" and image.ndim == 3)
        if not is_smooth and name not in ("area", "nearest", "nearest-exact"):
            raise UnsupportedSample(f"its mode is {name}")
        if align_corners is not None and not is_smooth:
            raise UnsupportedSample(f"it has align_corners={align_corners} in mode {name}")
        if reason := unsupported_alignment(align_corners):
            raise UnsupportedSample(reason)
        if dtype != torch.float32 and (dtype != torch.float64 or name.startswith("nearest")):
            raise UnsupportedSample(f"it interpolates in {dtype}")
        if name == "nearest-exact" and (image.device.type != "cpu" or _may_be_channels_last(image)):
            raise UnsupportedSample("nearest-exact rounds differently on a GPU, and with the channels last")
        return cls(mode, align_corners, dtype)

    def extra_info(self) -> dict[str, Any]:
        align_corners = TraceKeys.NONE if self.align_corners is None else self.align_corners
        return {"mode": self.mode, "align_corners": align_corners, "dtype": str(self.dtype)[6:]}


@rule(T.Resize, T.Resized, relies_on=SMOOTHER)
def resize(transform: Any, images: Images, sample: Sample) -> None:
    resizer, names = array_form(transform), ("mode", "align_corners", "dtype", "anti_aliasing", "anti_aliasing_sigma")
    for image, *options, anti_aliasing, sigma in with_options(transform, images, resizer, *names):
        shape, size = image.spatial_shape, _new_size(resizer, image.spatial_shape)
        how, sigmas = Interpolation.of(image, *options), []
        if anti_aliasing and any(map(int.__lt__, size, shape)):
            factors = np.divide(shape, size, dtype=np.float32)
            given = (factors - 1) / 2 if sigma is None else np.array(ensure_tuple_rep(sigma, len(shape)))
            sigmas = np.where(factors > 1, given, 0).tolist()
        image.metadata.push_record(resizer, shape, how.extra_info() | {"new_dim": 0})
        resize_to(image, size, how, sigmas)


@rule(T.Zoom, T.Zoomd)
def zoom(transform: Any, images: Images, sample: Sample) -> None:
    zoomer = array_form(transform)
    for image, how, padding in zoom_options(transform, zoomer, images, ensure_tuple(zoomer.zoom)):
        zoom_and_record(zoomer, image, ensure_tuple_rep(zoomer.zoom, image.ndim - 1), how, padding)


@rule(T.RandZoom, T.RandZoomd)
def rand_zoom(transform: Any, images: Images, sample: Sample) -> None:
    zoomer, rank = array_form(transform), common_rank(*images.values())
    options = zoom_options(transform, zoomer, images, least_zoom(zoomer, rank))
    fires = draw_both(transform, first_image(images), always=True)
    for image, how, padding in options:
        if fires:
            zoom_and_record(zoomer, image, drawn_zoom(zoomer), how, padding, "Zoom")
        image.cast(torch.float32)
        wrap_records(transform, image)


def least_zoom(zoomer: Any, rank: int) -> list[float]:
    """The smallest factor that a `RandZoom` can draw for each axis."""
    if not 0 < len(least := list(map(min, zoomer.min_zoom, zoomer.max_zoom))) <= rank:
        raise UnsupportedSample(f"it has {len(least)} factors for {rank} spatial axes")
    return least[:1] * (rank - len(least)) + least


def resize_to(image: LazyImage, size: tuple[int, ...], how: Interpolation, sigmas: Sequence[float] = ()) -> None:
    """Resize the image, after a Gaussian filter if there are `sigmas`, and update its affine. It becomes float32."""
    shape, mode = image.spatial_shape, str(how.mode)
    image.metadata.multiply_affine(_scaling(shape, size, bool(how.align_corners)))
    if mode == "area":
        interpolation.average_areas(image, size, sigmas)
        return
    if mode == "bicubic":
        interpolation.resize_bicubic(image, size, how.align_corners, how.dtype, sigmas)
        return
    mode = _LINEAR[len(size) - 1] if mode in _LINEAR else mode
    taps = [
        interpolation.interpolate_taps(length, new, _thin_sizes(size, new), mode, how.align_corners, how.dtype)
        for length, new in zip(shape, size, strict=True)
    ]
    interpolation.resample_along_axes(
        image, list(map(interpolation.after_gaussian, taps, shape, sigmas)) if sigmas else taps
    )


def _thin_sizes(size: tuple[int, ...], along: int) -> tuple[int, ...]:
    """The least sizes for the other axes with which torch picks the kernel that it picks for `size`."""
    if len(size) == 3:
        return (1, 1)
    return (1 if sum(size) <= interpolation.SMALL_PICTURE else max(interpolation.SMALL_PICTURE + 1 - along, 1),)


@functools.lru_cache(4096)
def _scaling(shape: tuple[int, ...], size: tuple[int, ...], align_corners: bool) -> np.ndarray:
    matrix = np.eye(len(shape) + 1)
    for axis, (length, new) in enumerate(zip(shape, size, strict=True) if shape != size else ()):
        if align_corners:
            matrix[axis, axis] = (length - 1) / (new - 1) if new > 1 else 0
        else:
            matrix[axis, axis], matrix[axis, -1] = length / new, (length / new - 1) / 2
    return matrix


def _may_be_channels_last(image: LazyImage) -> bool:
    """torch has a kernel of its own for such an image with more than three channels."""
    return image.channels > 3 and isinstance(image.source, torch.Tensor) and image.source.stride(0) == 1


def _new_size(resizer: Any, shape: tuple[int, ...]) -> tuple[int, ...]:
    wanted = resizer.spatial_size
    if resizer.size_mode == "all" and len(ensure_tuple(wanted)) == len(shape):
        size = tuple(map(int, fall_back_tuple(wanted, shape)))
    elif resizer.size_mode == "longest" and isinstance(wanted, int):
        size = tuple(round(length * (wanted / max(shape))) for length in shape)
    else:
        raise UnsupportedSample("it does not have one size for each spatial axis")
    if min(size) < 1:
        raise UnsupportedSample("the result is empty")
    return size


def zoom_options(transform: Any, zoomer: Any, images: Images, least: Sequence[float]) -> list[tuple[Any, ...]]:
    """Each image with its interpolation and padding mode, which must work for every zoom from `least` up."""
    found, names = [], ("padding_mode", "mode", "align_corners", "dtype")
    for image, padding, *options in with_options(transform, images, zoomer, *names):
        how, shape = Interpolation.of(image, *options), image.spatial_shape
        filling = fill_of(padding, zoomer.kwargs, torch.float32) if zoomer.keep_size else None
        if how.align_corners and 1 in shape:
            raise UnsupportedSample("it aligns the corners of an axis of one voxel")
        for length, factor in zip(shape, least if len(least) > 1 else [*least] * len(shape), strict=False):
            new = math.floor(length * factor)
            if new < 1 or (filling in ("reflect", "wrap") and (length - new + 1) // 2 >= new):
                raise UnsupportedSample("the zoomed image can be empty, or smaller than its padding")
        found.append((image, how, padding))
    return found


def zoom_and_record(
    zoomer: Any, image: LazyImage, factors: Any, how: Interpolation, padding: Any, name: Any = None
) -> None:
    shape, metadata = image.spatial_shape, image.metadata
    size = tuple(math.floor(length * float(factor)) for length, factor in zip(shape, factors, strict=True))
    resize_to(image, size, how)
    image.is_borrowed |= size == shape  # MONAI's result is a copy even so
    extra_info = how.extra_info() | {"do_padcrop": False, "padcrop": {}}
    if zoomer.keep_size and size != shape:
        starts = [max(new // 2 - length // 2, 0) for length, new in zip(shape, size, strict=True)]
        crop_to_box(zoomer, image, starts, list(map(min, shape, size)), "CenterSpatialCrop")
        gaps = [max(length - new, 0) for length, new in zip(shape, size, strict=True)]
        pad_by(zoomer, image, ((0, 0), *((gap // 2, (gap + 1) // 2) for gap in gaps)), padding, "SpatialPad")
        join_crop_and_pad(zoomer, image, size, "ResizeWithPadOrCrop")
        if metadata.is_tracked:
            extra_info |= {"do_padcrop": True, "padcrop": metadata.pop_record()}
    metadata.push_record(zoomer, shape, extra_info, name)
