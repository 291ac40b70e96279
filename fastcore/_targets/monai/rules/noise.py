"""Noise, blur and dropout."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from monai import transforms as T
from monai.networks.layers import gaussian_1d
from torch import Tensor

from fastcore._compat.transforms import has_fired
from fastcore._lazy import executor
from fastcore._lazy.filters import convolution_taps, gaussian_taps
from fastcore._lazy.image import LazyImage
from fastcore._ops.gather.spec import Taps
from fastcore._ops.normal import draw_normal
from fastcore._targets.monai.rules import dtypes
from fastcore._targets.monai.rules.forms import array_form, common_shape, draw, draw_both, first_image
from fastcore._targets.monai.rules.registry import SMOOTHER, Images, UnsupportedSample, rule
from fastcore._targets.monai.rules.voxels import numpy_on_cpu, upload, writable_values
from fastcore._targets.monai.sample import Sample


@rule(T.RandGaussianNoise, T.RandGaussianNoised, unsupported_options=dtypes.plain_options("mean", "std", "dtype"))
def rand_gaussian_noise(transform: Any, images: Images, sample: Sample) -> None:
    """All keys get the same noise, which has the first key's shape."""
    inner, shape = array_form(transform), first_image(images).shape
    for image in images.values():
        dtypes.require(dtypes.of(inner.dtype, image.dtype), (torch.float32,))
        if image.spatial_shape != shape[1:] or shape[0] not in (1, image.channels):
            raise UnsupportedSample("its keys differ in size, or in their number of channels")
    if inner is not transform and not draw(transform):
        return
    T.RandomizableTransform.randomize(inner, None)
    if not has_fired(inner):
        return
    std = inner.R.uniform(0, inner.std) if inner.sample_std else inner.std
    inner.noise = noise = draw_normal(inner.R, inner.mean, std, shape)
    for image in images.values():
        dtypes.compute_in(image, torch.float32)
        image.add_buffer(upload(noise, image.device))


def _unsupported_sigmas(transform: Any) -> str | None:
    smoother = array_form(transform)
    if smoother.approx not in ("erf", "sampled", "scalespace"):
        return f"its approx is {smoother.approx!r}"
    given = smoother.sigma if hasattr(smoother, "sigma") else [*smoother.sigma_x, *smoother.sigma_y, *smoother.sigma_z]
    sigmas = given if isinstance(given, Sequence) else [given]
    is_usual = all(dtypes.is_number(sigma) and sigma >= 0 for sigma in sigmas)
    return None if is_usual else "a sigma is not a number from 0 up"


@rule(T.GaussianSmooth, T.GaussianSmoothd, unsupported_options=_unsupported_sigmas, relies_on=SMOOTHER)
def gaussian_smooth(transform: Any, images: Images, sample: Sample) -> None:
    smoother = array_form(transform)
    for image in images.values():
        sigmas = smoother.sigma if isinstance(smoother.sigma, Sequence) else [smoother.sigma] * (image.ndim - 1)
        if len(sigmas) != image.ndim - 1:
            raise UnsupportedSample(f"it has {len(sigmas)} sigmas for {image.ndim - 1} spatial axes")
        _smooth(image, sigmas, smoother.approx)


@rule(T.RandGaussianSmooth, T.RandGaussianSmoothd, unsupported_options=_unsupported_sigmas, relies_on=SMOOTHER)
def rand_gaussian_smooth(transform: Any, images: Images, sample: Sample) -> None:
    smoother = array_form(transform)
    if draw_both(transform):
        for image in images.values():
            _smooth(image, (smoother.x, smoother.y, smoother.z)[: image.ndim - 1], smoother.approx)


def _smooth(image: LazyImage, sigmas: Sequence[float], approx: str) -> None:
    def taps(length: int, sigma: Any) -> Taps | None:
        if approx != "erf":
            return convolution_taps(length, gaussian_1d(sigma, approx=approx).numpy())
        return gaussian_taps(length, sigma) if np.float32(sigma) else None

    dtypes.compute_in(image, torch.float32)
    if any(each := list(map(taps, image.spatial_shape, sigmas))):
        image.resample_separably(each)
    else:
        image.is_borrowed = True  # MONAI's result is a copy even so


def _unsupported_dropout(transform: Any) -> str | None:
    fill = array_form(transform).fill_value
    is_usual = fill is None or all(map(dtypes.is_number, fill if isinstance(fill, tuple | list) else [fill]))
    return None if is_usual else "its fill_value is neither a number nor a pair of them"


@rule(T.RandCoarseDropout, T.RandCoarseDropoutd, unsupported_options=_unsupported_dropout)
def rand_coarse_dropout(transform: Any, images: Images, sample: Sample) -> None:
    dropper, shape = array_form(transform), common_shape(images)
    is_constant = dtypes.is_number(dropper.fill_value)
    needs_numpy = not (is_constant and dropper.dropout_holes)
    if needs_numpy and any(image.dtype == torch.bfloat16 for image in images.values()):
        raise UnsupportedSample("MONAI computes it in NumPy, which has no bfloat16")
    fills = [dtypes.stored_as(dropper.fill_value, image.dtype) if is_constant else None for image in images.values()]
    if not draw_both(transform, shape):
        return
    for image, fill in zip(images.values(), fills, strict=True):
        if not dropper.dropout_holes:
            _fill_around_holes(dropper, image, fill)
        elif fill is not None:
            for _, *slices in dropper.hole_coords:
                image.fill_box([along.start for along in slices], [along.stop for along in slices], fill)
        else:
            values = numpy_on_cpu(writable_values(image))
            bounds = _fill_range(dropper, values)
            for hole in dropper.hole_coords:
                _fill_randomly(values[hole], dropper.R, *bounds)


def _fill_around_holes(dropper: Any, image: LazyImage, fill: float | None) -> None:
    kept = numpy_on_cpu(executor.read_values(image).to(image.dtype))
    image.start_pass(result := executor.allocate(image.shape, image.dtype, image.device))
    values = numpy_on_cpu(result)
    if fill is None:
        _fill_randomly(values, dropper.R, *_fill_range(dropper, kept))
    else:
        result.fill_(fill)
    for hole in dropper.hole_coords:
        values[hole] = kept[hole]


def _fill_range(dropper: Any, values: Any) -> Sequence[Any]:
    if dropper.fill_value is not None:
        return list(dropper.fill_value)
    return [bound.double() if isinstance(bound, Tensor) else bound for bound in (values.min(), values.max())]


def _fill_randomly(values: Any, random_state: np.random.RandomState, low: Any, high: Any) -> None:
    if isinstance(values, Tensor):  # NumPy's own formula, so that the bounds need not be read from the GPU
        values.copy_(low + (high - low) * upload(random_state.random_sample(values.shape), values.device))
    else:
        values[...] = random_state.uniform(low, high, values.shape)
