"""Resizing and zooming, as torch's `interpolate` does them."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from monai import transforms as T
from monai.utils import TraceKeys, ensure_tuple, ensure_tuple_rep, fall_back_tuple, get_equivalent_dtype

from fastcore._compat.resizing import drawn_zoom
from fastcore._compat.transforms import has_fired
from fastcore._lazy.image import LazyImage
from fastcore._lazy.interpolation import (
    SMALL_PICTURE,
    after_gaussian,
    average_areas,
    interpolate_taps,
    resample_along_axes,
)
from fastcore._targets.monai.rules.crop import crop_to_box
from fastcore._targets.monai.rules.registry import (
    Images,
    UnsupportedSample,
    draw_firing,
    first_image,
    require_exact_alignment,
    rule,
    with_options,
)
from fastcore._targets.monai.sample import Sample

_LINEAR = ("linear", "bilinear", "trilinear")
_PADDINGS = {"constant": "constant", "edge": "edge", "replicate": "edge", "reflect": "reflect"}
_NONE, _EXTRA = TraceKeys.NONE, TraceKeys.EXTRA_INFO


class Interpolation(NamedTuple):
    """The options of `interpolate`, and the dtype in which it runs."""

    mode: Any
    align_corners: bool | None
    dtype: torch.dtype

    @classmethod
    def of(cls, image: LazyImage, mode: Any, align_corners: Any, dtype: Any) -> Interpolation:
        """From MONAI's options, if they can be reproduced for this image."""
        name, dtype = str(mode), _torch_dtype(dtype or image.dtype)
        if name not in (*_LINEAR, "area", "nearest", "nearest-exact"):
            raise UnsupportedSample(f"its mode is {name}")
        if align_corners is not None and (name not in _LINEAR or type(align_corners) is not bool):
            raise UnsupportedSample(f"it has align_corners={align_corners} in mode {name}")
        require_exact_alignment(align_corners)
        if dtype != torch.float32 and (dtype != torch.float64 or name.startswith("nearest")):
            raise UnsupportedSample(f"it interpolates in {dtype}")
        if name == "nearest-exact" and (image.device.type != "cpu" or _may_be_channels_last(image)):
            raise UnsupportedSample("nearest-exact rounds differently on a GPU, and with the channels last")
        return cls(mode, align_corners, dtype)

    def extra_info(self) -> dict[str, Any]:
        align_corners = _NONE if self.align_corners is None else self.align_corners
        return {"mode": self.mode, "align_corners": align_corners, "dtype": str(self.dtype)[6:]}


class _Padding(NamedTuple):
    mode: Any
    value: float


@rule(T.Resize)
def resize(transform: Any, images: Images, sample: Sample) -> None:
    _resize(transform, first_image(images))


@rule(T.Resized)
def resized(transform: Any, images: Images, sample: Sample) -> None:
    options = (transform.mode, transform.align_corners, transform.dtype)
    smoothing = (transform.anti_aliasing, transform.anti_aliasing_sigma)
    for image, *own in with_options(transform, images, *options, *smoothing):
        _resize(transform.resizer, image, *own)


@rule(T.Zoom, T.Zoomd)
def zoom(transform: Any, images: Images, sample: Sample) -> None:
    zoomer = getattr(transform, "zoomer", transform)
    factors = ensure_tuple(zoomer.zoom)
    for image, how, padding in _zoom_options(transform, zoomer, images, factors):
        _zoom(zoomer, image, ensure_tuple_rep(zoomer.zoom, image.ndim - 1), how, padding)


@rule(T.RandZoom, T.RandZoomd)
def rand_zoom(transform: Any, images: Images, sample: Sample) -> None:
    zoomer, first = getattr(transform, "rand_zoom", transform), first_image(images)
    rank, least = first.ndim - 1, list(map(min, zoomer.min_zoom, zoomer.max_zoom))
    if not 0 < len(least) <= rank or any(image.ndim != first.ndim for image in images.values()):
        raise UnsupportedSample("its zoom or its keys differ in their number of axes")
    if zoomer is not transform and zoomer.prob != 1:
        raise UnsupportedSample("its inner RandZoom has a prob")
    options = _zoom_options(transform, zoomer, images, least[:1] * (rank - len(least)) + least)
    fires = draw_firing(transform, first)
    if zoomer is not transform:
        zoomer.randomize(first)
    for image, how, padding in options:
        if fires and has_fired(zoomer):
            _zoom(zoomer, image, drawn_zoom(zoomer), how, padding, "Zoom")
            if zoomer is not transform:
                image.metadata.wrap_record(zoomer, image.spatial_shape)
        else:
            image.cast(torch.float32)
        image.metadata.wrap_record(transform, image.spatial_shape)


def resize_to(image: LazyImage, size: tuple[int, ...], how: Interpolation, sigmas: Sequence[float] = ()) -> None:
    """Resize the image, after a Gaussian filter if there are `sigmas`, and update its affine. It becomes float32."""
    shape, mode = image.spatial_shape, str(how.mode)
    image.metadata.multiply_affine(_scaling(shape, size, bool(how.align_corners)))
    if mode == "area":
        average_areas(image, size, sigmas)
        return
    mode = _LINEAR[len(size) - 1] if mode in _LINEAR else mode
    taps = [
        interpolate_taps(length, new, _thin_sizes(size, new), mode, how.align_corners, how.dtype)
        for length, new in zip(shape, size, strict=True)
    ]
    resample_along_axes(image, list(map(after_gaussian, taps, shape, sigmas)) if sigmas else taps)


def _thin_sizes(size: tuple[int, ...], along: int) -> tuple[int, ...]:
    """The least sizes for the other axes with which torch picks the kernel that it picks for `size`."""
    if len(size) == 3:
        return (1, 1)
    return (1 if sum(size) <= SMALL_PICTURE else max(SMALL_PICTURE + 1 - along, 1),)


@functools.lru_cache(4096)
def _scaling(shape: tuple[int, ...], size: tuple[int, ...], align_corners: bool) -> np.ndarray:
    matrix = np.eye(len(shape) + 1)
    for axis, (length, new) in enumerate(zip(shape, size, strict=True) if shape != size else ()):
        if align_corners:
            matrix[axis, axis] = (length - 1) / (new - 1) if new > 1 else 0
        else:
            matrix[axis, axis], matrix[axis, -1] = length / new, (length / new - 1) / 2
    return matrix


@functools.cache
def _torch_dtype(dtype: Any) -> Any:
    return get_equivalent_dtype(dtype, torch.Tensor)


def _may_be_channels_last(image: LazyImage) -> bool:
    """torch has a kernel of its own for such an image with more than three channels."""
    return image.channels > 3 and isinstance(image.source, torch.Tensor) and image.source.stride(0) == 1


def _resize(
    resizer: Any,
    image: LazyImage,
    mode: Any = None,
    align_corners: Any = None,
    dtype: Any = None,
    anti_aliasing: Any = None,
    sigma: Any = None,
) -> None:
    """An option that is None is the resizer's own."""
    shape, wanted = image.spatial_shape, resizer.spatial_size
    if resizer.size_mode == "all" and len(ensure_tuple(wanted)) == len(shape):
        size = tuple(map(int, fall_back_tuple(wanted, shape)))
    elif resizer.size_mode == "longest" and isinstance(wanted, int):
        size = tuple(round(length * (wanted / max(shape))) for length in shape)
    else:
        raise UnsupportedSample("it does not have one size for each spatial axis")
    if min(size) < 1:
        raise UnsupportedSample("the result is empty")
    align_corners = resizer.align_corners if align_corners is None else align_corners
    how = Interpolation.of(image, resizer.mode if mode is None else mode, align_corners, dtype or resizer.dtype)
    sigmas: list[float] = []
    if (resizer.anti_aliasing if anti_aliasing is None else anti_aliasing) and any(map(int.__lt__, size, shape)):
        sigma = resizer.anti_aliasing_sigma if sigma is None else sigma
        factors = np.divide(shape, size, dtype=np.float32)
        given = (factors - 1) / 2 if sigma is None else np.array(ensure_tuple_rep(sigma, len(shape)))
        sigmas = np.where(factors > 1, given, 0).tolist()
    image.metadata.push_record(resizer, shape, how.extra_info() | {"new_dim": 0})
    resize_to(image, size, how, sigmas)


def _zoom_options(
    transform: Any, zoomer: Any, images: Images, least: Sequence[float]
) -> list[tuple[LazyImage, Interpolation, _Padding]]:
    """Each image with its options, which must work for every zoom from the factors `least` up."""
    rows: Any = [(first_image(images), None, None, None, None)]
    if zoomer is not transform:
        options = (transform.mode, transform.padding_mode, transform.align_corners, transform.dtype)
        rows = with_options(transform, images, *options)
    found = []
    for image, mode, padding_mode, align_corners, dtype in rows:
        align_corners = zoomer.align_corners if align_corners is None else align_corners
        how = Interpolation.of(image, zoomer.mode if mode is None else mode, align_corners, dtype or zoomer.dtype)
        padding_mode, shape = padding_mode or zoomer.padding_mode, image.spatial_shape
        kind, value = _PADDINGS.get(padding_mode), next(iter(zoomer.kwargs.values()), 0)
        has_value = kind == "constant" and list(zoomer.kwargs) in (["value"], ["constant_values"])
        if zoomer.keep_size and (kind is None or (zoomer.kwargs and not (has_value and type(value) in (int, float)))):
            raise UnsupportedSample("its padding is not by edge, reflection or one constant")
        if align_corners and 1 in shape:
            raise UnsupportedSample("it aligns the corners of an axis of one voxel")
        for length, factor in zip(shape, least if len(least) > 1 else [*least] * len(shape), strict=False):
            new = math.floor(length * factor)
            if new < 1 or (kind == "reflect" and (length - new + 1) // 2 >= new):
                raise UnsupportedSample("the zoomed image can be empty, or too small to reflect")
        found.append((image, how, _Padding(padding_mode, value)))
    return found


def _zoom(
    zoomer: Any,
    image: LazyImage,
    factors: Sequence[float],
    how: Interpolation,
    padding: _Padding,
    name: str | None = None,
) -> None:
    shape, metadata = image.spatial_shape, image.metadata
    size = tuple(math.floor(length * float(factor)) for length, factor in zip(shape, factors, strict=True))
    resize_to(image, size, how)
    extra_info = how.extra_info() | {"do_padcrop": False, "padcrop": {}}
    if zoomer.keep_size and size != shape:
        starts = [max(new // 2 - length // 2, 0) for length, new in zip(shape, size, strict=True)]
        crop_to_box(zoomer, image, starts, list(map(min, shape, size)), "CenterSpatialCrop")
        _pad_to(zoomer, image, shape, padding)
        if metadata.is_tracked:
            *earlier, crop_info, pad_info = metadata.records
            metadata.push_record(zoomer, size, {"pad_info": pad_info, "crop_info": crop_info}, "ResizeWithPadOrCrop")
            extra_info["do_padcrop"], extra_info["padcrop"] = True, metadata.records[-1]
            metadata.records = tuple(earlier)
    metadata.push_record(zoomer, shape, extra_info, name)


def _pad_to(zoomer: Any, image: LazyImage, size: tuple[int, ...], padding: _Padding) -> None:
    shape, kind = image.spatial_shape, _PADDINGS[padding.mode]
    widths = [((new - length) // 2, (new - length + 1) // 2) for length, new in zip(shape, size, strict=True)]
    image.metadata.push_record(zoomer, shape, {"padded": ((0, 0), *widths), "mode": f"{padding.mode}"}, "SpatialPad")
    image.metadata.translate([-before for before, _ in widths])
    if kind == "constant":
        image.pad(widths, float(np.float32(padding.value)))
    elif shape != size:
        image.look_up([_padded_indices(length, width, kind) for length, width in zip(shape, widths, strict=True)])


@functools.lru_cache(4096)
def _padded_indices(length: int, width: tuple[int, int], mode: Any) -> np.ndarray | None:
    return np.pad(np.arange(length), width, mode) if any(width) else None
