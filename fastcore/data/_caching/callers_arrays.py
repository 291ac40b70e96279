"""Tells a cached array that the caller can still write to, such as a pseudo-label, from one that a transform made."""

from __future__ import annotations

import bisect
import functools
import itertools
import types
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from monai.transforms import Transform
from torch import Tensor
from torch.utils.data import Dataset

from fastcore._tree import as_plain_tensor
from fastcore.data._caching.fingerprint import external_variables, library_version

_ATOMS = (str, bytes, int, float, type(None), type, types.ModuleType)


class CallersArrays:
    """The memory of the arrays that some objects hold: a data set's items, and the tables of its transforms."""

    def __init__(self, *roots: Any) -> None:
        extents = sorted(_extent(array) for array in _arrays(list(roots)))
        self._starts = [start for start, _ in extents]
        self._furthest_ends = list(itertools.accumulate((end for _, end in extents), max))

    def __contains__(self, value: Any) -> bool:
        """Whether a value is an array that begins inside one of them."""
        if not self._starts or not _is_array(value):
            return False
        address = _extent(value)[0]
        index = bisect.bisect_right(self._starts, address) - 1
        return index >= 0 and address < self._furthest_ends[index]


def _is_array(value: Any) -> bool:
    return isinstance(value, np.ndarray) or (isinstance(value, Tensor) and value.layout == torch.strided)


def _extent(array: Any) -> tuple[int, int]:
    """The addresses of its first byte, and of the byte after its last."""
    if isinstance(array, Tensor):
        array = as_plain_tensor(array)
        address, strides = array.data_ptr(), [stride * array.itemsize for stride in array.stride()]
    else:
        address, strides = array.ctypes.data, array.strides
    reaches = [max(length - 1, 0) * stride for length, stride in zip(array.shape, strides, strict=True)]
    return address + sum(r for r in reaches if r < 0), address + sum(r for r in reaches if r > 0) + array.itemsize


def _arrays(pending: list[Any]) -> Iterator[Any]:
    seen = {}  # it holds what it has seen, so that no id is used again
    while pending:
        value = pending.pop()
        if isinstance(value, _ATOMS) or id(value) in seen:
            continue
        seen[id(value)] = value
        if _is_array(value):
            yield value
            pending += list(value.flat) if isinstance(value, np.ndarray) and value.dtype == object else ()
        else:
            pending += _parts(value)


def _parts(value: Any) -> list[Any]:
    if isinstance(value, (dict, list, tuple)):
        return list(value.values() if isinstance(value, dict) else value)
    if isinstance(value, types.FunctionType):
        is_users = library_version(value.__module__) is None
        return [external_variables(value), value.__defaults__, value.__kwdefaults__] if is_users else []
    if isinstance(value, types.MethodType):
        return [value.__self__, value.__func__]
    if isinstance(value, functools.partial):
        return [value.func, value.args, value.keywords]
    users_classes = [kind for kind in type(value).__mro__ if _is_users_class(kind)]
    if not users_classes and not isinstance(value, (Transform, Dataset, types.SimpleNamespace)):
        return []
    return [getattr(value, "__dict__", None), *(dict(vars(kind)) for kind in users_classes)]


def _is_users_class(kind: type) -> bool:
    return not kind.__module__.startswith("fastcore.") and library_version(kind.__module__) is None
