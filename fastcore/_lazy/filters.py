"""Convolutions along one axis, as taps for `LazyImage.resample_separably`."""

from __future__ import annotations

import math

import numpy as np

from fastcore._ops.gather.spec import Taps


def gaussian_taps(length: int, sigma: float, truncated: float = 4.0) -> Taps:
    """As MONAI's `GaussianFilter` with `approx="erf"`, which pads with zeros. `sigma` must be above 0."""
    sigma = float(np.float32(sigma))
    radius = int(max(sigma * truncated, 0.5) + 0.5)
    cumulative = [math.erf((edge - 0.5) / (sigma * math.sqrt(2))) / 2 for edge in range(-radius, radius + 2)]
    return convolution_taps(length, np.diff(cumulative))


def convolution_taps(length: int, kernel: np.ndarray) -> Taps:
    """For a kernel with an odd number of weights, and zeros beyond the image."""
    indices = np.arange(length, dtype=np.int32)[:, None] + np.arange(len(kernel), dtype=np.int32) - len(kernel) // 2
    inside = indices.clip(0, length - 1)
    return Taps(inside, (inside == indices) * kernel.astype(np.float32))
