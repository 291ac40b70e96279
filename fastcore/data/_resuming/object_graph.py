"""Finds what a data set or sampler is made of: its transforms, inner data sets and random generators."""

from __future__ import annotations

import copy
import functools
import random
import types
from collections.abc import Iterator
from typing import Any

import monai.data
import numpy as np
import torch
from monai.transforms import Randomizable, ThreadUnsafe, Transform
from torch.utils.data import Dataset

from fastcore.data._caching.fingerprint import library_version, external_variables

GENERATORS = (np.random.RandomState, np.random.Generator, torch.Generator, random.Random)

_LEAVES = (type, types.ModuleType, torch.Tensor, np.ndarray, str, int, float, *GENERATORS)
_BULK = ("_cache", "_budget", "_verified")
_MANY = 256  # a longer container holds data, unless it starts with a data set or a transform


def parts(value: Any) -> dict[Any, Any]:
    """An object's attributes or a container's items, leaving out bulk data."""
    if isinstance(value, (list, tuple, dict)):
        first = next(iter(value.values() if isinstance(value, dict) else value), None)
        if len(value) > _MANY and not (isinstance(first, Dataset) or callable(first)):
            return {}
        return value if isinstance(value, dict) else dict(enumerate(value))
    if isinstance(value, _LEAVES):
        return {}
    if isinstance(value, types.FunctionType):
        return external_variables(value) if library_version(value.__module__) is None else {}
    if isinstance(value, types.MethodType):
        return {"__self__": value.__self__}
    if isinstance(value, functools.partial):
        return {name: getattr(value, name) for name in ("func", "args", "keywords")}
    found = dict(sorted(getattr(value, "__dict__", {}).items(), key=lambda item: str(item[0])))
    if isinstance(value, monai.data.Dataset):
        items = found.get("data")
        zipped = not isinstance(items, (list, tuple)) or any(isinstance(item, Dataset) for item in items[:_MANY])
        bulk = _BULK if zipped else (*_BULK, "data")
        found = {name: part for name, part in found.items() if name not in bulk}
    # Until it is seeded, a random transform draws from a generator of its class.
    return {"R": value.R} | found if isinstance(value, Randomizable) else found


def _module_generators(kind: type) -> dict[Any, Any]:
    """The generators that the methods of a user's class take from their module."""
    own = (base for base in kind.__mro__ if library_version(base.__module__) is None)
    methods = [method for base in own for method in vars(base).values() if isinstance(method, types.FunctionType)]
    return {(name,): part for m in methods for name, part in external_variables(m).items() if isinstance(part, GENERATORS)}


def walk(*roots: Any, fence: tuple[type, ...] = ()) -> Iterator[tuple[Any, Any, Any]]:
    """Each (owner, key, part) below the roots, in an order that is the same in every process."""
    seen: set[int] = set()
    owners: list[Any] = [roots]
    for owner in owners:
        for key, part in (parts(owner) | _module_generators(type(owner))).items():
            yield owner, key, part
            if id(part) not in seen and not isinstance(part, fence + _LEAVES):
                seen.add(id(part))
                owners.append(part)


def private_copy(value: Any, copies: dict[int, Any] | None = None, inside: bool = False) -> Any:
    """A copy with transforms and generators of its own, for another thread. Data and caches are shared."""
    copies = {} if copies is None else copies
    if id(value) in copies:
        return copies[id(value)]
    copies[id(value)] = value  # for a cycle
    twin: Any
    if isinstance(value, GENERATORS):
        twin = copy.deepcopy(value)
    elif isinstance(value, types.MethodType):
        twin = types.MethodType(value.__func__, private_copy(value.__self__, copies))
        twin = value if twin.__self__ is value.__self__ else twin
    elif isinstance(value, (types.FunctionType, functools.partial)):
        twin = value
    else:
        transform = isinstance(value, (Transform, ThreadUnsafe))
        old = parts(value)
        new = {key: private_copy(part, copies, transform) for key, part in old.items()}
        changed = {key: part for key, part in new.items() if part is not old[key]}
        twin = _replaced(value, changed) if changed or transform or (inside and type(value) in (list, dict)) else value
    copies[id(value)] = twin
    return twin


def _replaced(value: Any, changed: dict[Any, Any]) -> Any:
    if isinstance(value, tuple):
        return getattr(value, "_make", type(value))([changed.get(index, item) for index, item in enumerate(value)])
    twin = copy.copy(value)
    target = twin if isinstance(twin, (list, dict)) else vars(twin)
    for key, part in changed.items():
        target[key] = part
    return twin
