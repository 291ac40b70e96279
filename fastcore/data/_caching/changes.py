"""Tells whether transforms have changed since the last look, far faster than a fingerprint would."""

from __future__ import annotations

import pickle
import types
from collections.abc import Sized
from typing import Any

import numpy as np
import torch
import xxhash
from monai.transforms import Transform

from fastcore._compat.datasets import TorchDataset
from fastcore._targets.monai.datasets.users_code import is_users
from fastcore.data._caching.fingerprint import ATOMS, Walk, fingerprint

_LONG = 64  # items: a longer container is a table
_LARGE = 4096  # elements of a numeric array, or characters of a string
_DEEP = 512  # values in all, for a table that is nested and not long
_REFERENCES = ("table ", "again ", "cycle ")  # the parts that stand for something outside a transform's own


class Outline(Walk):
    """Like a fingerprint, but a table counts only by identity and length. So it holds within one process.

    Two outlines are equal unless a setting changed, or a table was replaced or resized.
    """

    def __init__(self, value: Any = None, previous: Outline | None = None) -> None:
        super().__init__()
        self._tables: dict[int, Any] = {}  # held, so that no other object can get the same id
        self._known_tables = previous._tables if previous else {}
        self._callables = 0
        # By id, the pickle and the parts of each transform that holds no table and none of the user's code.
        self.plain: dict[int, tuple[bytes | None, list[str]]] = {}
        self._known_plain = previous.plain if previous else {}
        try:
            self.add(value)
        except RecursionError:  # the fingerprint reports it
            self.parts = ["too deep"]
        self._known_tables, self._known_plain = {}, {}

    def __reduce__(self) -> Any:
        return Outline, ()  # ids mean nothing in a copy, so it starts as the outline of no transforms

    def read_tables(self) -> str:
        """A digest of what the tables hold, which shows an edit in place."""
        tables, digest = list(self._tables.values()), xxhash.xxh3_128()
        try:
            _TablePickler(types.SimpleNamespace(write=digest.update), 5).dump(tables)
        except Exception:  # an object may refuse in any way
            return fingerprint(tables)[0]
        return digest.hexdigest()

    def add(self, value: Any) -> None:
        kind = type(value)
        if kind in ATOMS and not (kind in (str, bytes) and len(value) > _LARGE):
            self.parts.append(repr(value))
            return
        if callable(value) or isinstance(value, (TorchDataset, types.ModuleType)):
            self._callables += not isinstance(value, type)
            (self._add_transform if isinstance(value, Transform) else super().add)(value)
            return
        size = _size(value)
        numeric = isinstance(value, torch.Tensor) or (isinstance(value, np.ndarray) and not value.dtype.hasobject)
        large = size > (_LARGE if numeric else _LONG)
        if not (large or kind is types.CodeType or id(value) in self._known_tables):
            start, callables = len(self.parts), self._callables
            super().add(value)
            if len(self.parts) - start <= _DEEP or self._callables != callables:  # a list of transforms is no table
                return
            del self.parts[start:]
        self._tables[id(value)] = value
        self.parts.append(f"table {id(value)} {size}")

    def _add_transform(self, transform: Any) -> None:
        """A plain one whose pickle is the same as last time needs no walk, which takes many times longer."""
        known = self._known_plain.get(id(transform))
        pickled = _pickled(transform) if known else None  # first, or it could hold a change that the walk has missed
        if known and pickled and pickled == known[0]:
            self.parts += known[1]
            self.plain[id(transform)] = known
            return
        start, unusual = len(self.parts), len(self._code) + len(self.opaque)
        super().add(transform)
        parts = self.parts[start:]
        if len(self._code) + len(self.opaque) == unusual and not any(part.startswith(_REFERENCES) for part in parts):
            self.plain[id(transform)] = pickled, parts

    def _module_source(self, module: str) -> None:
        """A module that is imported does not change with its file."""


class _TablePickler(pickle.Pickler):
    """Reads plain containers in C. Pickle would take the user's code by its name alone, and copy a tensor."""

    def reducer_override(self, value: Any) -> Any:
        is_users_code = isinstance(value, (type, types.FunctionType)) and is_users(value.__module__)
        if is_users_code or isinstance(value, (torch.Tensor, types.CodeType)):
            return str, (fingerprint(value)[0],)
        return NotImplemented


def _pickled(value: Any) -> bytes | None:
    try:
        return pickle.dumps(value)
    except Exception:  # an object may refuse in any way
        return None


def _size(value: Any) -> int:
    if isinstance(value, np.ndarray):
        return value.size
    if isinstance(value, torch.Tensor):
        return value.numel()
    try:
        return len(value) if isinstance(value, Sized) else 0
    except Exception:  # such as a sparse matrix, which has the method but no length
        return 0
