"""Maps a function over a sample or batch: nested dicts, lists, tuples and dataclasses."""

from __future__ import annotations

import copy
import dataclasses
from collections import UserDict
from collections.abc import Callable, Container
from enum import Enum
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fastcore._compat.storage import without_subclass_dispatch

_IMMUTABLE = (str, int, float, type(None), Enum, np.number, torch.dtype)
_ATOMS = (*_IMMUTABLE, np.ndarray, Tensor)
_PLAINEST = {str, int, float, bool, type(None)}
_COMMON = {*_PLAINEST, np.ndarray, Tensor}  # an image's metadata has dozens, and isinstance is slow


def map_leaves(
    function: Callable[[Any], Any], tree: Any, records: Callable[[Any], Any] | None = None, kept: Container[int] = ()
) -> Any:
    """A copy of the containers, with each leaf replaced.

    `records`, if given, takes MONAI's bookkeeping entries. A container whose id is in `kept` counts as a leaf.
    """
    kind = type(tree)
    if kind in _COMMON or (kept and id(tree) in kept):
        return function(tree)
    if kind is dict and not records:
        return {k: function(v) if type(v) in _COMMON else map_leaves(function, v, None, kept) for k, v in tree.items()}
    if kind is list or kind is tuple:
        return kind([function(v) if type(v) in _COMMON else map_leaves(function, v, records, kept) for v in tree])
    if isinstance(tree, _ATOMS):
        return function(tree)
    if isinstance(tree, (dict, UserDict)):
        mapped = copy.copy(tree)
        for key, value in tree.items():
            aside = records and isinstance(key, str) and key.endswith(("_meta_dict", "_transforms"))
            mapped[key] = records(value) if records and aside else map_leaves(function, value, records, kept)
        return mapped
    if isinstance(tree, tuple) and hasattr(tree, "_make"):
        return tree._make([map_leaves(function, item, records, kept) for item in tree])
    if dataclasses.is_dataclass(tree) and not isinstance(tree, type):
        twin = copy.copy(tree)
        fields = {each.name: getattr(tree, each.name) for each in dataclasses.fields(tree) if hasattr(tree, each.name)}
        for name, value in (fields | getattr(tree, "__dict__", {})).items():
            object.__setattr__(twin, name, map_leaves(function, value, records, kept))
        return twin
    return function(tree)


def leaves(tree: Any) -> list[Any]:
    found: list[Any] = []
    map_leaves(found.append, tree)
    return found


def unchanged(value: Any) -> Any:
    return value


def copied(value: Any) -> Any:
    """A deep copy of a leaf. For what an image's metadata holds, it is several times faster than `copy.deepcopy`."""
    if type(value) in _PLAINEST:
        return value
    if type(value) is np.ndarray and not value.dtype.hasobject:
        return value.copy("K")
    if isinstance(value, _IMMUTABLE):
        return value
    return value.clone() if type(value) is Tensor and not value.requires_grad else copy.deepcopy(value)


def as_plain_tensor(tensor: Tensor) -> Tensor:
    """Without its subclass, on which each op would copy the metadata."""
    if type(tensor) is Tensor:
        return tensor
    with without_subclass_dispatch():
        return tensor.as_subclass(Tensor)


def wrap_as_subclass(tensor: Tensor, kind: type[Tensor], attributes: dict[str, Any]) -> Tensor:
    """A plain tensor as a `kind`, such as MetaTensor, with these attributes."""
    if kind is not Tensor:
        tensor = tensor.as_subclass(kind)
    vars(tensor).update(attributes)
    return tensor
