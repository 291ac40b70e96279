"""Finds what a data set or sampler is made of: its transforms, inner data sets and random generators."""

from __future__ import annotations

import copy
import functools
import random
import types
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from monai.transforms import Randomizable, ThreadUnsafe, Transform

from fastcore._compat.dataset_reading import CACHE
from fastcore._compat.datasets import Dataset, TorchDataset
from fastcore._targets.monai.datasets.users_code import external_variables, is_users

GENERATORS = (np.random.RandomState, np.random.Generator, torch.Generator, random.Random)

Edge = tuple[Any, Any, Any]  # an owner, an attribute's name or an item's key, and the part found there

_LEAVES = (type, types.ModuleType, torch.Tensor, np.ndarray, str, int, float, type(None), *GENERATORS)
_CACHE_ATTRIBUTES = (CACHE, "_budget", "_verified", "_outline", "_stamper")  # large, and never random
_MANY = 256  # a longer container holds data, unless it starts with a data set or a transform


def parts(value: Any) -> dict[Any, Any]:
    """An object's attributes or a container's items, leaving out a data set's items and caches."""
    if isinstance(value, (list, tuple, dict)):
        first = next(iter(value.values() if isinstance(value, dict) else value), None)
        if len(value) > _MANY and not (isinstance(first, TorchDataset) or callable(first)):
            return {}
        return value if isinstance(value, dict) else dict(enumerate(value))
    if isinstance(value, _LEAVES):
        return {}
    if isinstance(value, types.FunctionType):
        return external_variables(value) if is_users(value.__module__) else {}
    if isinstance(value, types.MethodType):
        return {"__self__": value.__self__}
    if isinstance(value, functools.partial):
        return {name: getattr(value, name) for name in ("func", "args", "keywords")}
    attributes = getattr(value, "__dict__", {})
    found = {name: attributes[name] for name in sorted(attributes, key=str)}
    if isinstance(value, Dataset):
        items = found.get("data")
        nested = not isinstance(items, (list, tuple)) or any(isinstance(item, TorchDataset) for item in items[:_MANY])
        left_out = _CACHE_ATTRIBUTES if nested else (*_CACHE_ATTRIBUTES, "data")
        found = {name: part for name, part in found.items() if name not in left_out}
    # Until it is seeded, a random transform draws from a generator of its class.
    return {"R": value.R} | found if isinstance(value, Randomizable) else found


def _module_generators(kind: type) -> dict[Any, Any]:
    """The generators that the methods of a user's class take from their module."""
    own = (base for base in kind.__mro__ if is_users(base.__module__))
    methods = [method for base in own for method in vars(base).values() if isinstance(method, types.FunctionType)]
    variables = (pair for method in methods for pair in external_variables(method).items())
    return {(name,): part for name, part in variables if isinstance(part, GENERATORS)}


def walk(*roots: Any, stop_at: tuple[type, ...] = ()) -> Iterator[Edge]:
    """Each edge below the roots, in an order that is the same in every process. Saved states rely on that order."""
    seen: set[int] = set()
    owners: list[Any] = [roots]
    leaves = stop_at + _LEAVES
    for owner in owners:
        kind, found = type(owner), parts(owner)
        if is_users(kind.__module__):
            found = found | _module_generators(kind)
        if hasattr(kind, "_stock_class"):  # a drop-in has the same state as the class that it replaces
            found = {key: part for key, part in found.items() if not str(key).startswith("_fastcore")}
        for key, part in found.items():
            yield owner, key, part
            if not isinstance(part, leaves) and id(part) not in seen:
                seen.add(id(part))
                owners.append(part)


def copy_for_thread(value: Any, copies: dict[int, Any] | None = None, in_transform: bool = False) -> Any:
    """A copy with transforms and generators of its own. Items and caches are shared, as are functions' variables."""
    copies = {} if copies is None else copies
    if id(value) in copies:
        return copies[id(value)]
    copies[id(value)] = value  # for a cycle
    result: Any
    if isinstance(value, GENERATORS):
        result = copy.deepcopy(value)
    elif isinstance(value, types.MethodType):
        owner = copy_for_thread(value.__self__, copies)
        result = value if owner is value.__self__ else types.MethodType(value.__func__, owner)
    elif isinstance(value, (types.FunctionType, functools.partial)):
        result = value
    else:
        transform = isinstance(value, (Transform, ThreadUnsafe))
        old = parts(value)
        new = {key: copy_for_thread(part, copies, transform) for key, part in old.items()}
        changed = {key: part for key, part in new.items() if part is not old[key]}
        mutable = transform or (in_transform and type(value) in (list, dict))
        result = _replaced(value, changed) if changed or mutable else value
    copies[id(value)] = result
    return result


def _replaced(value: Any, changed: dict[Any, Any]) -> Any:
    if isinstance(value, tuple):
        return getattr(value, "_make", type(value))([changed.get(index, item) for index, item in enumerate(value)])
    result = copy.copy(value)
    target = result if isinstance(result, (list, dict)) else vars(result)
    for key, part in changed.items():
        target[key] = part
    return result
