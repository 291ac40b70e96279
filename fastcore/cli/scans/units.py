"""The units of length that headers name."""

from __future__ import annotations

import re
import warnings
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from fastcore.cli.scans.header import Header

_MILLIMETRES = {"m": 1e3, "cm": 10.0, "mm": 1.0, "um": 1e-3, "nm": 1e-6, "pm": 1e-9, "angstrom": 1e-7, "in": 25.4}
_SPELLINGS = {
    r"[µμ\ufffd]|\\u00b5|micro(ns?$)": "u",  # ImageJ escapes the sign, and other programs write it in Latin-1
    r"^u$": "um",
    r"met(er|re)s?$": "m",
    r"^centi": "c",
    r"^milli": "m",
    r"^micro": "u",
    r"^nano": "n",
    r"^(angstroms|å|\\u00c5)$": "angstrom",
    r"^inch(es)?$": "in",
}


def millimetres(unit: object) -> float | None:
    """How many there are in the unit. None if it is no length, as "pixel" is not."""
    name = str(unit or "").strip().lower()
    for pattern, short in _SPELLINGS.items():
        name = re.sub(pattern, short, name)
    if name not in _MILLIMETRES and not re.fullmatch(r"\?*|(pi|vo)xels?|px|none|unknown", name):
        warnings.warn(f"a header names the unit {unit!r}, which is no known length, and is ignored", stacklevel=1)
    return _MILLIMETRES.get(name)


def in_units(header: Header, units: Sequence[float | None]) -> Header:
    """`header`, whose affine has the file's own numbers, given the millimetres in the unit of each axis of space."""
    first = next((unit for unit in units if unit), None)
    scales = np.diag([*(unit or first or 1 for unit in [*units, None, None, None][:3]), 1])
    if (scales == np.eye(4)).all():
        return replace(header, unit=first)
    other = None if header.other_affine is None else scales @ header.other_affine
    return replace(header, affine=scales @ header.affine, unit=first, other_affine=other, former_affine=header.affine)


def unit_name(length: float) -> str:
    """The short name of a unit that `millimetres` has returned."""
    return next(name for name, each in _MILLIMETRES.items() if np.isclose(each, length, atol=0))
