"""Draws NumPy's legacy normal deviates, bit for bit."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np


def draw_normal(random_state: np.random.RandomState, mean: float, std: float, shape: Sequence[int]) -> np.ndarray:
    """`random_state.normal(mean, std, size=shape).astype(np.float32)`, which leaves the generator in the same state."""
    return random_state.normal(mean, std, size=tuple(shape)).astype(np.float32)
