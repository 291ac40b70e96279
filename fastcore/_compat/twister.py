"""The memory of the Mersenne Twisters: torch's, and NumPy's, which `get_state` is slow to copy, a word at a time."""

from __future__ import annotations

import ctypes

import numpy as np
from torch import Tensor

from fastcore._compat.generators import bit_generator_of

_SIZE = 625 * 4  # bytes: 624 words, and the position in them
# The start of what `torch.Generator.get_state` gives on the CPU. `left` is one more than the words that are unused.
_TORCH_STATE = np.dtype([("seed", "u8"), ("left", "i4"), ("seeded", "i4"), ("next", "u8"), ("key", "u8", 624)])


def read_twister(generator: np.random.RandomState) -> bytes | None:
    """The state, without any spare normal deviate. None for another kind of generator."""
    bits = bit_generator_of(generator)
    return ctypes.string_at(bits.ctypes.state_address, _SIZE) if type(bits) is np.random.MT19937 else None


def write_twister(generator: np.random.RandomState, state: bytes) -> None:
    ctypes.memmove(bit_generator_of(generator).ctypes.state_address, state, _SIZE)


def read_torch_twister(state: Tensor) -> tuple[bytes, int]:
    """The words in a generator's state, and the position in them."""
    fields = np.frombuffer(state.numpy(), _TORCH_STATE, 1)[0]
    return fields["key"].astype(np.uint32).tobytes(), 625 - int(fields["left"])


def write_torch_twister(state: Tensor, key: bytes, position: int) -> None:
    fields = np.frombuffer(state.numpy(), _TORCH_STATE, 1)
    fields["key"], fields["left"], fields["next"] = np.frombuffer(key, np.uint32), 625 - position, position
