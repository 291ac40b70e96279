"""Reads the state of NumPy's Mersenne Twister, of which each batch saves dozens.

`RandomState.get_state` takes about 50 µs, as it copies the key one Python integer at a time. Reading the objects'
memory takes 2. Where the fields lie is found from a probe, and if that fails, `get_state` is used.
"""

from __future__ import annotations

import ctypes
import struct
import sys

import numpy as np

State = tuple[bytes, int, int, float]  # key, position, whether a normal deviate is waiting, and its value

_KEY, _GAUSS = struct.Struct("2496si"), struct.Struct("id")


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
