"""Tells a cached array that the caller can still write to, such as a pseudo-label, from one that a transform made."""

from __future__ import annotations

import bisect
import dataclasses
import gc
import itertools
import types
from collections import UserDict
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import numpy as np
from torch import Tensor

from fastcore._targets.monai.datasets.users_code import external_variables, is_users
from fastcore._tree import as_plain_tensor

_ATOMS = (str, bytes, int, float, type(None), types.ModuleType, types.FrameType)


class CallersArrays:
    """The memory of the arrays that some object holds: for a data set, its items and the tables of its transforms."""

    def __init__(self, root: Any) -> None:
        extents = sorted(filter(None, map(_extent, _reachable(root))))
        self._starts = [start for start, _ in extents]
        self._furthest_ends = list(itertools.accumulate((end for _, end in extents), max))

    def __contains__(self, value: Any) -> bool:
        """Whether a value is an array that begins inside one of them."""
        if not self._starts or not (extent := _extent(value)):
            return False
        index = bisect.bisect_right(self._starts, extent[0]) - 1
        return index >= 0 and extent[0] < self._furthest_ends[index]


def containers_in(root: Any) -> dict[int, Any]:
    """By id, the containers that it holds and that can be edited. A copy of one would miss the caller's later edits."""
    kinds = (list, dict, UserDict)
    return {id(v): v for v in _reachable(root) if issubclass(type(v), kinds) or dataclasses.is_dataclass(type(v))}


def _extent(array: Any) -> tuple[int, int] | None:
    """The addresses of an array's first byte, and of the byte after its last. None for anything else."""
    if issubclass(type(array), np.ndarray):
        return _span(array, array.ctypes.data, array.strides)
    if issubclass(type(array), Tensor):
        with suppress(RuntimeError, ValueError):  # it has no such memory: it is sparse, or is a lazy module's
            array = as_plain_tensor(array)
            return _span(array, array.data_ptr(), [stride * array.itemsize for stride in array.stride()])
    return None


def _span(array: Any, address: int, strides: Any) -> tuple[int, int]:
    reaches = [max(length - 1, 0) * stride for length, stride in zip(array.shape, strides, strict=True)]
    return address + sum(r for r in reaches if r < 0), address + sum(r for r in reaches if r > 0) + array.itemsize


def _reachable(root: Any) -> Iterator[Any]:
    pending, seen = [root], {}  # it holds what it has seen, so that no id is used again
    while pending:
        value = pending.pop()
        if not issubclass(type(value), _ATOMS) and id(value) not in seen:
            seen[id(value)] = value
            pending += _parts(value)
            yield value


def _parts(value: Any) -> list[Any]:
    """What an object refers to, but for the variables of libraries' modules and classes."""
    kind = type(value)  # `isinstance` would ask the object, and a proxy may do anything then
    if kind is types.FunctionType:
        variables = external_variables(value) if is_users(value.__module__) else value.__closure__
        return [variables, value.__defaults__, value.__kwdefaults__]
    if issubclass(kind, type):
        return [dict(vars(value)), value.__bases__] if is_users(str(value.__module__)) else []
    if issubclass(kind, np.ndarray):
        return list(value.flat) if value.dtype == object else []
    return [] if issubclass(kind, Tensor) else gc.get_referents(value)
