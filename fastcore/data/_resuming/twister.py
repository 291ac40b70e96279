"""Reads the states of NumPy's and Python's Mersenne Twisters, of which each batch saves dozens.

`RandomState.get_state` takes about 50 µs, as it copies the key one Python integer at a time. Reading the objects'
memory takes 2. Where the fields lie is found from a probe, and if that fails, `get_state` is used.
"""

from __future__ import annotations

import ctypes
import functools
import random
import struct
import sys
from typing import Any

import numpy as np

State = tuple[bytes, int, int, float]  # key, position, whether a normal deviate is waiting, and its value

_KEY, _GAUSS = struct.Struct("2496si"), struct.Struct("id")
_PYTHON = struct.Struct("i624I")  # position and key


def _asked(generator: np.random.RandomState) -> State:
    _, key, position, has_gauss, gauss = generator.get_state()
    return np.asarray(key, "<u4").tobytes(), int(position), int(has_gauss), float(gauss)


def _find_fields() -> tuple[int, int] | None:
    if sys.implementation.name != "cpython" or sys.byteorder != "little":
        return None
    probe = np.random.RandomState(1)
    probe.standard_normal()
    key, position, has_gauss, gauss = _asked(probe)
    inner, outer = (ctypes.string_at(id(part), type(part).__basicsize__) for part in (probe._bit_generator, probe))
    offsets = inner.find(_KEY.pack(key, position)), outer.find(_GAUSS.pack(has_gauss, gauss))
    return offsets if min(offsets) >= 0 else None


_OFFSETS = _find_fields()


def twister_state(generator: np.random.RandomState) -> State:
    """The generator's bit generator must be MT19937."""
    if _OFFSETS is None:
        return _asked(generator)
    key = ctypes.string_at(id(generator._bit_generator) + _OFFSETS[0], _KEY.size)
    return _KEY.unpack(key) + _GAUSS.unpack(ctypes.string_at(id(generator) + _OFFSETS[1], _GAUSS.size))


def _find_python_key() -> int | None:
    if sys.implementation.name != "cpython":
        return None
    probe = random.Random(1)
    *key, position = probe.getstate()[1]
    offset = ctypes.string_at(id(probe), type(probe).__mro__[1].__basicsize__).find(_PYTHON.pack(position, *key))
    return offset if offset >= 0 else None


_PYTHON_OFFSET = _find_python_key()


def python_state(generator: random.Random) -> tuple[Any, ...]:
    """Its `getstate()`. While it is unused, its 625 integers are one tuple, which is neither rebuilt nor compared."""
    if _PYTHON_OFFSET is None or type(generator) is not random.Random:
        return generator.getstate()
    key = _python_key(ctypes.string_at(id(generator) + _PYTHON_OFFSET, _PYTHON.size))
    return generator.VERSION, key, vars(generator)["gauss_next"]


@functools.lru_cache(maxsize=4)
def _python_key(memory: bytes) -> tuple[int, ...]:
    numbers = _PYTHON.unpack(memory)
    return numbers[1:] + numbers[:1]
