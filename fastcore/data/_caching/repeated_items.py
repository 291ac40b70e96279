"""Finds the items that a data set lists more than once, as it does to oversample them."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import Any

from monai.transforms import Lambda, Lambdad

from fastcore._compat.transforms import Compose, stock_class
from fastcore._targets.monai.datasets.storage import Followed, Stored
from fastcore._tree import map_leaves
from fastcore.data._caching.fingerprint import fingerprint


def first_listings(items: Sequence[Any]) -> dict[int, int]:
    """For each item that repeats an earlier one, that one's index. Arrays must be the same objects to count."""
    first: dict[object, int] = {}
    listings = {index: first.setdefault(_key(item), index) for index, item in enumerate(items)}
    return {index: earlier for index, earlier in listings.items() if earlier != index}


def give_equal_results(transforms: Sequence[Any]) -> bool:
    """Whether these cached transforms are sure to make the same of the same item. A user's own might count or draw."""
    return all(
        stock_class(each).__module__.startswith("monai.") and not isinstance(each, (Lambda, Lambdad, Compose))
        for each in transforms
    )


def content_digest(sample: Any) -> str | None:
    """A digest of a packed sample, or None if it holds something that cannot be compared."""

    def described(leaf: Any) -> Any:
        if type(leaf) is Followed:
            return id(leaf.array)  # equal values may not stay equal
        return [leaf.values, str(leaf.dtype), leaf.kind.__name__, leaf.attributes] if isinstance(leaf, Stored) else leaf

    digest, opaque = fingerprint(map_leaves(described, sample))
    return None if opaque else digest


def _key(value: Any) -> object:
    if type(value) is dict:
        return dict, tuple((name, _key(part)) for name, part in value.items())
    if type(value) in (list, tuple):
        return type(value), tuple(map(_key, value))
    return (type(value), repr(value)) if isinstance(value, (str, int, float, os.PathLike)) else id(value)
