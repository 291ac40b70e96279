"""The inverses of MONAI's transforms, for lazy images. Each reads the record that its transform wrote."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from monai import transforms as T
from monai.utils import TraceKeys

from fastcore._compat import releases
from fastcore._compat.inverting import is_record_of
from fastcore._lazy.image import LazyImage
from fastcore._ops.gather.spec import ADD, MULTIPLY, Instruction
from fastcore._targets.monai.rules.flip import flip_axes, quarter_turn, spatial_axes
from fastcore._targets.monai.rules.forms import array_form
from fastcore._targets.monai.rules.registry import SAMPLER, UnsupportedSample
from fastcore._targets.monai.rules.regrid import Sampling, regrid, spatial_affine
from fastcore._targets.monai.rules.resize import Interpolation, resize_to
from fastcore._targets.monai.rules.spacing import axis_labels, orientations, reorient
from fastcore._targets.upstream import Upstream

Record = dict[Any, Any]
Undo = Callable[[Any, LazyImage, Record], None]

_EXTRA, _SIZE, _FIRED, _NONE = TraceKeys.EXTRA_INFO, TraceKeys.ORIG_SIZE, TraceKeys.DO_TRANSFORM, TraceKeys.NONE

# The tables are by MONAI's `inverse` function, so they hold for a subclass unless it has its own.
_UNDO: dict[Any, Undo] = {}
_HAND_OVER: set[Any] = set()  # the dictionary transforms whose array form does the work
_UPSTREAM: dict[Any, Upstream] = {}


def undo_last(transform: Any, image: LazyImage) -> None:
    """As a dictionary transform's `inverse`. If it raises `UnsupportedSample`, the image may have been changed."""
    worker, record = _worker(transform), image.metadata.pop_applied_operation()
    undo = _UNDO.get(inverse_function(worker))
    # A subclass of an array form may override the methods that `inverse` calls.
    is_overridden = worker is not transform and not type(worker).__module__.startswith("monai.")
    if undo is None or is_overridden or record is None or not is_record_of(worker, record):
        raise UnsupportedSample("its inverse has no rule, or the last record is not its own")
    undo(worker, image, record)


def unknown_inverse(transform: Any) -> str | None:
    """Why `undo_last` must not stand for this transform's `inverse`, if MONAI's code for that has changed."""
    found = (_UPSTREAM.get(inverse_function(each)) for each in (transform, _worker(transform)))
    return next((upstream.reason for upstream in found if upstream and upstream.reason), None)


def _worker(transform: Any) -> Any:
    if inverse_function(transform) not in _HAND_OVER:
        return transform
    return getattr(array_form(transform), "sp_resample", array_form(transform))


def inverse_function(transform: Any) -> Any:
    return getattr(getattr(transform, "inverse", None), "__func__", None)


def _undoes(kind: Any, *dictionary_forms: Any, relies_on: tuple[str, ...] = ()) -> Callable[[Undo], Undo]:
    _HAND_OVER.update(form.inverse for form in dictionary_forms)
    _UPSTREAM.update({each.inverse: Upstream(each, *relies_on) for each in (*dictionary_forms, kind)})
    return lambda undo: _UNDO.setdefault(kind.inverse, undo)


@_undoes(T.SpatialResample, T.SpatialResampled, T.Spacingd, T.ResampleToMatchd, relies_on=(SAMPLER,))
def _resampling(transform: Any, image: LazyImage, record: Record) -> None:
    _require_eager(transform)
    options, size = record[_EXTRA], _original_size(image, record)
    align_corners = options["align_corners"] != _NONE and options["align_corners"]
    how = Sampling.of(options["mode"], options["padding_mode"], align_corners, getattr(torch, options["dtype"], None))
    source, target = (spatial_affine(each, len(size)) for each in (image.metadata.affine(), options["src_affine"]))
    regrid(image, source, target, size, how)


@_undoes(T.Orientation, T.Orientationd)
def _orientation(transform: Any, image: LazyImage, record: Record) -> None:
    labels = axis_labels(transform, image)
    axcodes = orientations.aff2axcodes(record[_EXTRA]["original_affine"], labels=labels)
    reorient(image, image.metadata.affine().numpy(), axcodes, labels)


@_undoes(T.Resize, T.Resized)
def _resize(transform: Any, image: LazyImage, record: Record) -> None:
    options, size = record[_EXTRA], _original_size(image, record)
    if options.get("new_dim"):
        raise UnsupportedSample("it added an axis")
    align_corners = None if options["align_corners"] == _NONE else options["align_corners"]
    resize_to(image, size, Interpolation.of(image, options["mode"], align_corners, options["dtype"]))


@_undoes(T.Zoom, T.Zoomd)
def _zoom(transform: Any, image: LazyImage, record: Record) -> None:
    if record[_EXTRA]["do_padcrop"]:
        _crop_then_pad(transform, image, record[_EXTRA]["padcrop"])
    _resize(transform, image, record)


@_undoes(T.RandZoomd)
def _rand_zoom(transform: Any, image: LazyImage, record: Record) -> None:
    if record[_FIRED] and record[_EXTRA][_FIRED]:
        _zoom(transform, image, record[_EXTRA][_EXTRA])


@_undoes(T.Crop, T.Cropd, T.SpatialCropd)
def _crop(transform: Any, image: LazyImage, record: Record) -> None:
    margins = record[_EXTRA]["cropped"]
    if len(margins) != 2 * (image.ndim - 1) or not all(type(margin) is int and margin >= 0 for margin in margins):
        raise UnsupportedSample("its record does not have two margins for each spatial axis")
    image.pad(list(zip(margins[::2], margins[1::2], strict=True)))
    image.metadata.translate([-margin for margin in margins[::2]])


@_undoes(T.Pad, T.Padd)
def _pad(transform: Any, image: LazyImage, record: Record) -> None:
    channels, *widths = ([int(before), int(after)] for before, after in record[_EXTRA]["padded"])
    sizes = [length - sum(width) for length, width in zip(image.spatial_shape, widths, strict=False)]
    if any(channels) or len(widths) != image.ndim - 1 or min(sizes) < 1 or min(map(min, widths)) < 0:
        raise UnsupportedSample("its padding is not a spatial border around the image")
    starts = [before for before, _ in widths]
    image.crop(starts, sizes)
    image.metadata.translate(starts)


@_undoes(T.CropForeground)
def _crop_foreground(transform: Any, image: LazyImage, record: Record) -> None:
    _pad(transform, image, record[_EXTRA]["pad_info"])
    _crop(transform, image, record)


@_undoes(T.ResizeWithPadOrCrop)
def _crop_then_pad(transform: Any, image: LazyImage, record: Record) -> None:
    _pad(transform, image, record[_EXTRA]["pad_info"])
    _crop(transform, image, record[_EXTRA]["crop_info"])


@_undoes(T.Flip, T.Flipd)
def _flip(transform: Any, image: LazyImage, record: Record) -> None:
    flip_axes(image, spatial_axes(image, transform.spatial_axis))


@_undoes(T.RandFlipd)
def _rand_flip(transform: Any, image: LazyImage, record: Record) -> None:
    if record[_FIRED]:
        _require_eager(transform.flipper)
        flip_axes(image, spatial_axes(image, transform.flipper.spatial_axis))


@_undoes(T.RandAxisFlipd)
def _rand_axis_flip(transform: Any, image: LazyImage, record: Record) -> None:
    if record[_FIRED] and record[_EXTRA][_FIRED]:
        flip_axes(image, spatial_axes(image, record[_EXTRA][_EXTRA][_EXTRA]["axes"]))


@_undoes(T.Rotate90, T.Rotate90d)
def _turn(transform: Any, image: LazyImage, record: Record) -> None:
    quarter_turn(image, record[_EXTRA]["axes"], -record[_EXTRA]["k"] % 4)


@_undoes(T.RandRotate90d)
def _rand_turn(transform: Any, image: LazyImage, record: Record) -> None:
    if record[_FIRED]:
        _turn(transform, image, record[_EXTRA])


def _normalization(transform: Any, image: LazyImage, record: Record) -> None:
    """MONAI gives a prediction the scale of the image that it was made from, too."""
    options = record[_EXTRA]
    count = image.channels if options["channel_wise"] else 1
    scales, shifts = options["div"][:count], options["sub"][:count]
    are_numbers = len(scales) == count and all(np.ndim(each) == 0 for each in (*scales, *shifts))
    if options["nonzero"] or not are_numbers or image.dtype != torch.float32:
        raise UnsupportedSample("it did not scale and shift whole float32 channels")
    scale, shift = (np.resize(np.fromiter(each, np.float32), image.channels) for each in (scales, shifts))
    image.apply(Instruction(MULTIPLY, scale), Instruction(ADD, shift))


if releases.NORMALIZATION_IS_INVERTIBLE:
    _undoes(T.NormalizeIntensity, T.NormalizeIntensityd)(_normalization)


def _require_eager(transform: Any) -> None:
    if transform.lazy:
        raise UnsupportedSample("it has lazy=True, which its inverse follows")


def _original_size(image: LazyImage, record: Record) -> tuple[int, ...]:
    size = tuple(map(int, record[_SIZE]))
    if len(size) != image.ndim - 1 or min(size) < 1:
        raise UnsupportedSample("its record does not have one size for each spatial axis")
    return size
