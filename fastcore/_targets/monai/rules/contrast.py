"""Changes of contrast: gamma, a shifted histogram and a bias field."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from monai import transforms as T
from torch import Tensor

from fastcore._compat.transforms import drawn_coefficients
from fastcore._lazy.image import LazyImage
from fastcore._ops.gather.spec import ADD, DIVIDE, MULTIPLY, POWER, SUBTRACT, Instruction
from fastcore._targets.monai.rules import dtypes
from fastcore._targets.monai.rules.forms import array_form, common_rank, draw_both, first_image
from fastcore._targets.monai.rules.registry import Images, UnsupportedSample, rule
from fastcore._targets.monai.rules.voxels import Statistics, measure, upload, writable_values
from fastcore._targets.monai.sample import Sample

_NEGATE = Instruction(MULTIPLY, -1.0)
_HOST_CHUNK = 1 << 17  # voxels, so that a chunk's temporaries stay in the CPU's cache


@rule(T.AdjustContrast, T.AdjustContrastd, unsupported_options=dtypes.plain_options("gamma"))
@rule(T.RandAdjustContrast, T.RandAdjustContrastd)
def adjust_contrast(transform: Any, images: Images, sample: Sample) -> None:
    inner = array_form(transform)
    adjuster = getattr(inner, "adjust_contrast", inner)
    for image in images.values():
        # MONAI's first steps are in the image's own dtype, in which a signed range or a negated uint8 can wrap around.
        if image.dtype != torch.uint8 or adjuster.invert_image or adjuster.retain_stats:
            dtypes.require(image.dtype)
        if adjuster.retain_stats and image.device.type != "cpu":
            raise UnsupportedSample("on a GPU, retain_stats would wait for the device once more than MONAI's does")
    if adjuster is inner or draw_both(transform):
        for image in images.values():
            _apply_gamma(image, adjuster, float(inner.gamma if adjuster is inner else inner.gamma_value))


def _apply_gamma(image: LazyImage, adjuster: Any, gamma: float) -> None:
    before: list[Statistics] = []

    def curve(found: Statistics) -> Sequence[Instruction]:
        before.append(found)
        low, span = found.minimum, found.maximum - found.minimum
        to_unit_range = Instruction(SUBTRACT, low), Instruction(DIVIDE, span + 1e-7)
        return *to_unit_range, Instruction(POWER, gamma), Instruction(MULTIPLY, span), Instruction(ADD, low)

    def restore_statistics(found: Statistics) -> Sequence[Instruction]:
        standardize = Instruction(SUBTRACT, found.mean), Instruction(DIVIDE, found.deviation(1) + 1e-8)
        return *standardize, Instruction(MULTIPLY, before[0].deviation(1)), Instruction(ADD, before[0].mean)

    dtypes.promote(image)
    if adjuster.invert_image:
        image.apply(_NEGATE)
    image.apply(measure(image, curve))
    if adjuster.retain_stats:
        image.apply(measure(image, restore_statistics))
    if adjuster.invert_image:
        image.apply(_NEGATE)


@rule(T.RandHistogramShift, T.RandHistogramShiftd)
def rand_histogram_shift(transform: Any, images: Images, sample: Sample) -> None:
    shifter = array_form(transform)
    for image in images.values():
        dtypes.require(image.dtype)
    if draw_both(transform):
        for image in images.values():
            _map_piecewise_linearly(writable_values(image).view(-1), shifter.floating_control_points)


def _map_piecewise_linearly(values: Tensor, targets: np.ndarray) -> None:
    """In place. `targets` says where evenly spaced points of the values' range go, as fractions of that range."""
    low, high = values.aminmax()
    span = high - low
    if values.is_cpu and span == 0:
        warnings.warn(f"The image's intensity is a single value {low}, so its histogram is not shifted.", stacklevel=1)
        return
    pieces, table = len(targets) - 1, upload(np.stack([targets[:-1], np.diff(targets)]), values.device)
    starts, rises = (table[0] * span + low).to(values.dtype), (table[1] * span).to(values.dtype)
    width = torch.where(span == 0, 1, span / pieces)
    # The points are evenly spaced, so a division finds each voxel's piece, where MONAI searches.
    for chunk in values.split(_HOST_CHUNK) if values.is_cpu else (values,):
        piece = chunk.sub_(low).div_(width).int().clamp_(0, pieces - 1)
        chunk.sub_(piece).mul_(rises.index_select(0, piece)).add_(starts.index_select(0, piece))


@rule(T.RandBiasField, T.RandBiasFieldd, unsupported_options=dtypes.plain_options("dtype"))
def rand_bias_field(transform: Any, images: Images, sample: Sample) -> None:
    inner = array_form(transform)
    common_rank(*images.values())
    for image in images.values():
        dtypes.require(dtypes.of(inner.dtype, image.dtype))
        if image.dtype == torch.bfloat16:
            raise UnsupportedSample("MONAI computes it in NumPy, which has no bfloat16")
    if draw_both(transform, first_image(images).spatial_shape):
        for image in images.values():
            image.cast(dtypes.of(inner.dtype, image.dtype))
            writable_values(image).mul_(_legendre_series(image, inner.degree, drawn_coefficients(inner)).exp_())


def _legendre_series(image: LazyImage, degree: int, coefficients: Sequence[float]) -> Tensor:
    """Its value at each voxel, with every axis running from -1 to 1."""
    orders = np.indices((degree + 1,) * (image.ndim - 1))
    series = np.zeros(orders.shape[1:])
    series[orders[0] >= orders[1] if image.ndim == 3 else orders.sum(0) <= degree] = coefficients
    *leading, last = (_legendre_basis(length, degree) for length in image.spatial_shape)
    for axis, basis in enumerate(leading):
        series = basis @ series if axis else np.tensordot(basis, series, 1)
    # Only the last axis makes the result full-sized. It is a sum, not a matmul, which autocast or TF32 would round.
    terms = upload(np.moveaxis(series, -1, 0).copy(), image.device).to(image.dtype)[..., None]
    polynomials = upload(last.T.copy(), image.device).to(image.dtype)
    field = torch.addcmul(terms[0], terms[1], polynomials[1]) if degree else terms[0]
    for order in range(2, degree + 1):
        field.addcmul_(terms[order], polynomials[order])
    return field


@functools.lru_cache(64)
def _legendre_basis(length: int, degree: int) -> np.ndarray:
    return np.polynomial.legendre.legvander(np.linspace(-1, 1, length, dtype=np.float32).astype(np.float64), degree)
