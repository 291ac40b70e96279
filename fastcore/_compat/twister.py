"""The memory of NumPy's Mersenne Twister, which `RandomState.get_state` is slow to copy, a word at a time."""

from __future__ import annotations

import ctypes

import numpy as np

from fastcore._compat.generators import bit_generator_of

_SIZE = 625 * 4  # bytes: 624 words, and the position in them


def read_twister(generator: np.random.RandomState) -> bytes | None:
    """The state, without any spare normal deviate. None for another kind of generator."""
    bits = bit_generator_of(generator)
    return ctypes.string_at(bits.ctypes.state_address, _SIZE) if type(bits) is np.random.MT19937 else None


def write_twister(generator: np.random.RandomState, state: bytes) -> None:
    ctypes.memmove(bit_generator_of(generator).ctypes.state_address, state, _SIZE)
