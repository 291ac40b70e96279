"""Scales, shifts and thresholds of the voxels' values."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from monai import transforms as T

from fastcore._compat.transforms import drawn_offset, inner_shifter
from fastcore._lazy.image import LazyImage
from fastcore._ops.gather import spec
from fastcore._ops.gather.spec import ADD, CLAMP, DIVIDE, MULTIPLY, SUBTRACT, Instruction
from fastcore._targets.monai.rules import dtypes
from fastcore._targets.monai.rules.dtypes import (
    FLOAT32_INTEGERS,
    FULL_FLOATS,
    HALF_FLOATS,
    SMALL_INTEGERS,
    plain_options,
)
from fastcore._targets.monai.rules.forms import array_form, draw_both, first_image
from fastcore._targets.monai.rules.registry import Images, UnsupportedSample, rule
from fastcore._targets.monai.rules.voxels import Statistics, measure
from fastcore._targets.monai.sample import Sample


@rule(T.ScaleIntensity, T.ScaleIntensityd, unsupported_options=plain_options("minv", "maxv", "factor", "dtype"))
def scale_intensity(transform: Any, images: Images, sample: Sample) -> None:
    scaler = array_form(transform)
    for image in images.values():
        dtype = dtypes.of(scaler.dtype, image.dtype)
        if scaler.minv is not None or scaler.maxv is not None:
            dtypes.require(dtype)
            dtypes.compute_in(image, dtype)
            _stretch(image, scaler.minv, scaler.maxv, scaler.channel_wise)
        elif scaler.factor is not None:
            _apply_number(image, MULTIPLY, 1 + scaler.factor)
        image.cast(dtype)


@rule(T.RandScaleIntensity, T.RandScaleIntensityd, unsupported_options=plain_options("dtype"))
def rand_scale_intensity(transform: Any, images: Images, sample: Sample) -> None:
    scaler = array_form(transform)
    fires = _draw_for_channels(transform, scaler, images)
    for image in images.values() if fires or scaler is transform else ():  # the array form casts even so
        dtype = dtypes.of(scaler.dtype, image.dtype)
        if fires:
            factor = scaler.factor[: image.channels] if scaler.channel_wise else scaler.factor
            dtypes.promote(image)
            image.apply(Instruction(MULTIPLY, 1 + _operand(factor)))
        image.cast(dtype)


def _unsupported_factor_key(transform: Any) -> str | None:
    return "it has a factor_key" if any(key is not None for key in getattr(transform, "factor_key", ())) else None


def _unsupported_shift(transform: Any) -> str | None:
    return _unsupported_factor_key(transform) or plain_options("offset")(transform)


@rule(T.ShiftIntensity, T.ShiftIntensityd, unsupported_options=_unsupported_shift)
def shift_intensity(transform: Any, images: Images, sample: Sample) -> None:
    shifter = array_form(transform)
    _require_bounds(images, shifter.safe)
    for image in images.values():
        _shift(image, shifter.offset, shifter.safe)


@rule(T.RandShiftIntensity, T.RandShiftIntensityd, unsupported_options=_unsupported_factor_key)
def rand_shift_intensity(transform: Any, images: Images, sample: Sample) -> None:
    shifter = array_form(transform)
    _require_bounds(images, safe := inner_shifter(shifter).safe)
    if _draw_for_channels(transform, shifter, images):
        offset = drawn_offset(shifter)
        for image in images.values():
            _shift(image, offset[: image.channels] if shifter.channel_wise else offset, safe)


@rule(T.StdShiftIntensity, T.StdShiftIntensityd, unsupported_options=plain_options("factor", "dtype"))
@rule(T.RandStdShiftIntensity, T.RandStdShiftIntensityd, unsupported_options=plain_options("dtype"))
def std_shift_intensity(transform: Any, images: Images, sample: Sample) -> None:
    shifter = array_form(transform)
    for image in images.values():
        dtypes.require(dtypes.of(shifter.dtype, image.dtype))
        if image.device.type != "cpu" and not shifter.nonzero:
            raise UnsupportedSample("on a GPU, MONAI's finds the deviation without waiting for it")
    fires = not isinstance(transform, T.Randomizable) or draw_both(transform)
    for image in images.values() if fires or shifter is transform else ():  # the array form casts even so
        dtypes.compute_in(image, dtypes.of(shifter.dtype, image.dtype))
        if fires:
            _shift_by_deviation(image, shifter)


@rule(
    T.ScaleIntensityRange,
    T.ScaleIntensityRanged,
    unsupported_options=plain_options("a_min", "a_max", "b_min", "b_max", "dtype"),
)
def scale_intensity_range(transform: Any, images: Images, sample: Sample) -> None:
    scaler = array_form(transform)
    if scaler.a_min == scaler.a_max:
        raise UnsupportedSample("a_min equals a_max")
    for image in images.values():
        dtype = dtypes.of(scaler.dtype, image.dtype)
        if image.dtype == torch.bool:
            raise UnsupportedSample("an image is of booleans")
        _apply_number(image, SUBTRACT, scaler.a_min)
        dtypes.promote(image)
        image.apply(Instruction(DIVIDE, float(scaler.a_max - scaler.a_min)))
        map_unit_range(image, scaler.b_min, scaler.b_max, scaler.clip)
        image.cast(dtype)


def map_unit_range(image: LazyImage, low: float | None, high: float | None, clip: bool) -> None:
    """Take 0 to `low` and 1 to `high`, if both are given, and perhaps clip to those that are."""
    if clip and low is None and high is None:
        raise UnsupportedSample("it clips, with neither b_min nor b_max")
    if low is not None and high is not None and (low, high) != (0, 1):
        image.apply(Instruction(MULTIPLY, float(high - low)))
        _apply_number(image, ADD, float(low))
    if clip:
        image.apply(Instruction(CLAMP, *(None if bound is None else float(bound) for bound in (low, high))))


@rule(T.ThresholdIntensity, T.ThresholdIntensityd, unsupported_options=plain_options("threshold", "cval"))
def threshold_intensity(transform: Any, images: Images, sample: Sample) -> None:
    options = array_form(transform)
    opcode = spec.KEEP_ABOVE if options.above else spec.KEEP_BELOW
    for image in images.values():
        dtype = image.dtype
        dtypes.require(dtype, FULL_FLOATS + HALF_FLOATS + SMALL_INTEGERS)
        compared_in = dtype if dtype.is_floating_point or isinstance(options.threshold, int) else torch.float32
        dtypes.compute_in(image, dtype)
        threshold, fill = dtypes.stored_as(options.threshold, compared_in), dtypes.stored_as(options.cval, dtype)
        image.apply(Instruction(opcode, threshold, fill))


@rule(T.SignalFillEmpty, T.SignalFillEmptyd, unsupported_options=plain_options("replacement"))
def signal_fill_empty(transform: Any, images: Images, sample: Sample) -> None:
    replacement = array_form(transform).replacement or 0.0
    for image in images.values():
        if image.dtype.is_floating_point:
            dtypes.compute_in(image, image.dtype)
            # After the clamp, only NaN is not above -inf.
            fill = Instruction(spec.KEEP_ABOVE, -math.inf, dtypes.stored_as(replacement, image.dtype))
            image.apply(_clamp_to(image.dtype), fill)
        image.is_borrowed = True  # MONAI copies an image of integers too


def _draw_for_channels(transform: Any, inner: Any, images: Images) -> bool:
    """For a transform that may draw a number for each channel of its first key."""
    first = first_image(images)
    if inner.channel_wise and any(image.channels > first.channels for image in images.values()):
        raise UnsupportedSample("it is channel_wise, and a key has more channels than the first")
    return draw_both(transform, first)


def _operand(value: Any) -> Any:
    """A number, or a list with one for each channel, as an instruction takes it."""
    return np.array(value, np.float64) if type(value) is list else float(value)


def _apply_number(image: LazyImage, opcode: int, number: Any) -> None:
    """As torch's op on the image and a Python number, or on each channel and its own from a list."""
    value = _operand(number)
    if isinstance(number, int | np.integer) and not image.dtype.is_floating_point:
        # The result keeps the image's dtype, and wraps around. Until then, float32 must hold it.
        dtypes.require(image.dtype, SMALL_INTEGERS)
        if (abs(value) * 2**15 if opcode == MULTIPLY else abs(value) + 2**15) > FLOAT32_INTEGERS:
            raise UnsupportedSample(f"{number} is out of range for {image.dtype}")
    else:
        dtypes.promote(image)
        if image.dtype in HALF_FLOATS and opcode != MULTIPLY and image.device.type == "cpu":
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
        constant = found.is_constant
        where: Any = np.where if any(constant.tolist()) else lambda _, __, usual: usual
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
