"""Scales, shifts and thresholds of the voxels' values."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from monai import transforms as T

from fastcore._compat.intensity_transforms import drawn_offset, inner_shifter
from fastcore._lazy.image import LazyImage
from fastcore._ops.gather import spec
from fastcore._ops.gather.spec import ADD, CLAMP, DIVIDE, MULTIPLY, SUBTRACT, Instruction
from fastcore._targets.monai.rules.arithmetic import (
    FLOAT32_INTEGERS,
    FULL_FLOATS,
    SMALL_INTEGERS,
    Statistics,
    array_transform,
    compute_in,
    draw_both,
    measure,
    operand,
    promote,
    require_channels_of_first,
    require_dtype,
    stored_as,
    torch_dtype,
    unsupported_dtype,
    unsupported_numbers,
)
from fastcore._targets.monai.rules.registry import Images, UnsupportedSample, draw_firing, first_image, rule
from fastcore._targets.monai.sample import Sample

_HALF_FLOATS = (torch.float16, torch.bfloat16)


def _unsupported_scale(transform: Any) -> str | None:
    scaler = array_transform(transform, "scaler")
    return unsupported_dtype(scaler.dtype) or unsupported_numbers(scaler.minv, scaler.maxv, scaler.factor)


@rule(T.ScaleIntensity, T.ScaleIntensityd, unsupported_options=_unsupported_scale)
def scale_intensity(transform: Any, images: Images, sample: Sample) -> None:
    scaler = array_transform(transform, "scaler")
    for image in images.values():
        dtype = torch_dtype(scaler.dtype) or image.dtype
        if scaler.minv is not None or scaler.maxv is not None:
            require_dtype(dtype, FULL_FLOATS)
            compute_in(image, dtype)
            _stretch(image, scaler.minv, scaler.maxv, scaler.channel_wise)
        elif scaler.factor is not None:
            _apply_number(image, MULTIPLY, 1 + scaler.factor)
        image.cast(dtype)


@rule(
    T.RandScaleIntensity,
    T.RandScaleIntensityd,
    unsupported_options=lambda transform: unsupported_dtype(array_transform(transform, "scaler").dtype),
)
def rand_scale_intensity(transform: Any, images: Images, sample: Sample) -> None:
    scaler = array_transform(transform, "scaler")
    if scaler.channel_wise:
        require_channels_of_first(images)
    if scaler is not transform and not draw_firing(transform):
        return
    fires = draw_firing(scaler, first_image(images))
    for image in images.values():
        dtype = torch_dtype(scaler.dtype) or image.dtype
        if fires:
            factor = scaler.factor[: image.channels] if scaler.channel_wise else scaler.factor
            promote(image)
            image.apply(Instruction(MULTIPLY, 1 + operand(factor)))
        image.cast(dtype)


def _unsupported_factor_key(transform: Any) -> str | None:
    return "it has a factor_key" if any(key is not None for key in getattr(transform, "factor_key", ())) else None


def _unsupported_shift(transform: Any) -> str | None:
    return _unsupported_factor_key(transform) or unsupported_numbers(array_transform(transform, "shifter").offset)


@rule(T.ShiftIntensity, T.ShiftIntensityd, unsupported_options=_unsupported_shift)
def shift_intensity(transform: Any, images: Images, sample: Sample) -> None:
    shifter = array_transform(transform, "shifter")
    _require_bounds(images, shifter.safe)
    for image in images.values():
        _shift(image, shifter.offset, shifter.safe)


@rule(T.RandShiftIntensity, T.RandShiftIntensityd, unsupported_options=_unsupported_factor_key)
def rand_shift_intensity(transform: Any, images: Images, sample: Sample) -> None:
    shifter = array_transform(transform, "shifter")
    safe = inner_shifter(shifter).safe
    _require_bounds(images, safe)
    if shifter.channel_wise:
        require_channels_of_first(images)
    if draw_both(transform, shifter, first_image(images)):
        offset = drawn_offset(shifter)
        for image in images.values():
            _shift(image, offset[: image.channels] if shifter.channel_wise else offset, safe)


def _unsupported_std_shift(transform: Any) -> str | None:
    shifter = array_transform(transform, "shifter")
    return unsupported_dtype(shifter.dtype) or unsupported_numbers(shifter.factor)


@rule(T.StdShiftIntensity, T.StdShiftIntensityd, unsupported_options=_unsupported_std_shift)
def std_shift_intensity(transform: Any, images: Images, sample: Sample) -> None:
    shifter = array_transform(transform, "shifter")
    for image in images.values():
        require_dtype(dtype := torch_dtype(shifter.dtype) or image.dtype, FULL_FLOATS)
        compute_in(image, dtype)
        _shift_by_deviation(image, shifter)


@rule(T.RandStdShiftIntensity, T.RandStdShiftIntensityd, unsupported_options=_unsupported_std_shift)
def rand_std_shift_intensity(transform: Any, images: Images, sample: Sample) -> None:
    shifter = array_transform(transform, "shifter")
    dtype = torch_dtype(shifter.dtype)
    for image in images.values():
        require_dtype(dtype or image.dtype, FULL_FLOATS)
    if shifter is not transform and not draw_firing(transform):
        return
    fires = draw_firing(shifter)
    for image in images.values():
        compute_in(image, dtype or image.dtype)
        if fires:
            _shift_by_deviation(image, shifter)


def unsupported_target_range(scaler: Any) -> str | None:
    if scaler.clip and scaler.b_min is None and scaler.b_max is None:
        return "it clips to no bounds"
    return unsupported_dtype(scaler.dtype) or unsupported_numbers(scaler.b_min, scaler.b_max)


def _unsupported_range(transform: Any) -> str | None:
    scaler = array_transform(transform, "scaler")
    reason = unsupported_target_range(scaler) or unsupported_numbers(scaler.a_min, scaler.a_max)
    return reason or ("a_min equals a_max" if scaler.a_min == scaler.a_max else None)


@rule(T.ScaleIntensityRange, T.ScaleIntensityRanged, unsupported_options=_unsupported_range)
def scale_intensity_range(transform: Any, images: Images, sample: Sample) -> None:
    scaler = array_transform(transform, "scaler")
    for image in images.values():
        dtype = torch_dtype(scaler.dtype) or image.dtype
        if image.dtype == torch.bool:
            raise UnsupportedSample("an image is of booleans")
        _apply_number(image, SUBTRACT, scaler.a_min)
        promote(image)
        image.apply(Instruction(DIVIDE, float(scaler.a_max - scaler.a_min)))
        map_unit_range(image, scaler.b_min, scaler.b_max, scaler.clip)
        image.cast(dtype)


def map_unit_range(image: LazyImage, low: float | None, high: float | None, clip: bool) -> None:
    """Take 0 to `low` and 1 to `high`, if both are given, and perhaps clip to those that are."""
    if low is not None and high is not None and (low, high) != (0, 1):
        image.apply(Instruction(MULTIPLY, float(high - low)))
        _apply_number(image, ADD, float(low))
    if clip:
        image.apply(Instruction(CLAMP, *(None if bound is None else float(bound) for bound in (low, high))))


@rule(
    T.ThresholdIntensity,
    T.ThresholdIntensityd,
    unsupported_options=lambda transform: unsupported_numbers(array_transform(transform, "filter").cval),
)
def threshold_intensity(transform: Any, images: Images, sample: Sample) -> None:
    options = array_transform(transform, "filter")
    opcode = spec.KEEP_ABOVE if options.above else spec.KEEP_BELOW
    for image in images.values():
        dtype = image.dtype
        require_dtype(dtype, FULL_FLOATS + _HALF_FLOATS + SMALL_INTEGERS)
        compared_in = dtype if dtype.is_floating_point or isinstance(options.threshold, int) else torch.float32
        compute_in(image, dtype)
        image.apply(Instruction(opcode, stored_as(options.threshold, compared_in), stored_as(options.cval, dtype)))


@rule(
    T.SignalFillEmpty,
    T.SignalFillEmptyd,
    unsupported_options=lambda t: unsupported_numbers(array_transform(t, "signal_fill_empty").replacement),
)
def signal_fill_empty(transform: Any, images: Images, sample: Sample) -> None:
    replacement = array_transform(transform, "signal_fill_empty").replacement or 0.0
    for image in images.values():
        if image.dtype.is_floating_point:
            compute_in(image, image.dtype)
            # After the clamp, only NaN is not above -inf.
            fill = Instruction(spec.KEEP_ABOVE, -math.inf, stored_as(replacement, image.dtype))
            image.apply(_clamp_to(image.dtype), fill)


def _apply_number(image: LazyImage, opcode: int, number: Any) -> None:
    """As torch's op on the image and a Python number, or on each channel and its own from a list."""
    value = operand(number)
    if isinstance(number, int | np.integer) and not image.dtype.is_floating_point:
        # The result keeps the image's dtype, and wraps around. Until then, float32 must hold it.
        require_dtype(image.dtype, SMALL_INTEGERS)
        if (abs(value) * 2**15 if opcode == MULTIPLY else abs(value) + 2**15) > FLOAT32_INTEGERS:
            raise UnsupportedSample(f"{number} is out of range for {image.dtype}")
    else:
        promote(image)
        if image.dtype in _HALF_FLOATS and opcode != MULTIPLY and image.device.type == "cpu":
            value = torch.tensor(value).to(image.dtype).double().numpy()  # there, torch rounds an addend first
    image.apply(Instruction(opcode, value))


def _require_bounds(images: Images, safe: bool) -> None:
    if safe and any(image.dtype in (torch.bool, torch.bfloat16) for image in images.values()):
        raise UnsupportedSample("MONAI knows no safe range for an image's dtype")


def _clamp_to(dtype: torch.dtype) -> Instruction:
    bounds = torch.finfo(dtype) if dtype.is_floating_point else torch.iinfo(dtype)
    return Instruction(CLAMP, float(bounds.min), float(bounds.max))


def _shift(image: LazyImage, offset: Any, safe: bool) -> None:
    dtype = image.dtype
    _apply_number(image, ADD, offset)
    if safe:
        image.apply(_clamp_to(dtype))
    image.cast(dtype)


def _stretch(image: LazyImage, low: float | None, high: float | None, channel_wise: bool) -> None:
    """Take the image's minimum to `low` and its maximum to `high`. MONAI multiplies a constant image by `low`."""
    span, start = (1.0, 0.0) if low is None or high is None else (float(high - low), float(low))
    factor_if_constant = 1.0 if low is None else float(low)

    def derive(found: Statistics) -> Sequence[Instruction]:
        constant, where = found.is_constant, found.where
        return (
            Instruction(SUBTRACT, where(constant, 0.0, found.minimum)),
            Instruction(DIVIDE, where(constant, 1.0, found.maximum - found.minimum)),
            Instruction(MULTIPLY, where(constant, factor_if_constant, span)),
            *([Instruction(ADD, where(constant, 0.0, start))] if start else ()),
        )

    image.apply(measure(image, derive, channel_wise))


def _shift_by_deviation(image: LazyImage, shifter: Any) -> None:
    factor, nonzero = float(shifter.factor), shifter.nonzero

    def derive(found: Statistics) -> Sequence[Instruction]:
        offset = factor * found.deviation()
        return (Instruction(spec.NORMALIZE_NONZERO, -offset, 1.0) if nonzero else Instruction(ADD, offset),)

    image.apply(measure(image, derive, shifter.channel_wise, nonzero))
