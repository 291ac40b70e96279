"""Draws NumPy's legacy normal deviates faster, and bit for bit."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from fastcore._ops.generator_locks import lock_of
from fastcore._ops.select import cpu_implementation, extension, implementation, threads

_FEWEST = 8192  # deviates for which reading and writing the generator's state pays
_SMALLEST, _LARGEST = 1e-30, 1e30  # for a deviation, so that float32 holds the results. The latter also for a mean


def draw_normal(random_state: np.random.RandomState, mean: float, std: float, shape: Sequence[int]) -> np.ndarray:
    """`random_state.normal(mean, std, size=shape).astype(np.float32)`, which leaves the generator in the same state."""
    shape = tuple(shape)
    if math.prod(shape) < _FEWEST:
        return reference_draw(random_state, mean, std, shape)
    numbers = all(isinstance(value, float | int | np.floating) for value in (mean, std))
    plain = numbers and abs(float(mean)) < _LARGEST and _SMALLEST < float(std) < _LARGEST
    if plain and type(random_state) is np.random.RandomState and _state(random_state)["bit_generator"] == "MT19937":
        compiled = cpu_implementation("normal")
        if compiled and _rounds_as_numpy_does():
            return compiled.draw(random_state, mean, std, shape)
    return implementation("normal", "reference").draw(random_state, mean, std, shape)


def reference_draw(random_state: np.random.RandomState, mean: float, std: float, shape: tuple[int, ...]) -> np.ndarray:
    return random_state.normal(mean, std, size=shape).astype(np.float32)


def cpu_draw(random_state: np.random.RandomState, mean: float, std: float, shape: tuple[int, ...]) -> np.ndarray:
    out = np.empty(shape, np.float32)
    with lock_of(random_state):
        state = _state(random_state)
        twister = (state["state"]["key"].tobytes(), state["state"]["pos"], bool(state["has_gauss"]), state["gauss"])
        key, *rest = extension().normal(*twister, float(mean), float(std), torch.from_numpy(out), threads())
        # NumPy copies the key a word at a time, which is faster from a list.
        random_state.set_state(("MT19937", np.frombuffer(key, np.uint32).tolist(), *rest))  # type: ignore[arg-type]
    return out


def _state(random_state: np.random.RandomState) -> dict[str, Any]:
    return dict(random_state.get_state(legacy=False))


@functools.cache
def _rounds_as_numpy_does() -> bool:
    """A NumPy that was compiled to fuse multiplications and additions, as is usual on Arm, draws other last bits."""
    ours, theirs = np.random.RandomState(0), np.random.RandomState(0)
    for _ in range(64):
        cpu_draw(ours, 0, 1, (1,))
        theirs.normal()
        if ours.normal() != theirs.normal():  # the second of a pair, which the state holds in float64
            return False
    return True
