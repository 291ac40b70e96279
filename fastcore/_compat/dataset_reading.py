"""How MONAI's data sets get from an index to the item that their random transforms are given."""

from __future__ import annotations

from typing import Any

from monai.transforms import RandomizableTrait, Transform

from fastcore._compat.datasets import CacheDataset, Dataset, PersistentDataset

__all__ = ["CacheDataset", "Dataset", "PersistentDataset"]


def first_random(compose: Any) -> int | None:
    """The index of the first transform whose result MONAI's caches do not keep, if there is one."""
    return compose.get_index_of_first(lambda t: isinstance(t, RandomizableTrait) or not isinstance(t, Transform))


def reads_like(dataset: Any, kind: type) -> bool:
    """Whether indexing a data set runs the code of `kind`, and no other, from the index to the finished sample."""
    is_indexed_alike = inherits(dataset, kind, "__getitem__") and inherits(dataset, kind, "__getitems__")
    return applies_transforms_like(dataset, kind) and is_indexed_alike


def applies_transforms_like(dataset: Any, kind: type) -> bool:
    """Whether a data set is a `kind`, and has overridden none of the methods that apply its random transforms."""
    return isinstance(dataset, kind) and all(
        inherits(dataset, kind, name) for name in ("_transform", "_post_transform")
    )


def inherits(dataset: Any, kind: type, method: str) -> bool:
    """Whether neither the data set's class nor the object itself has replaced, or added, a method of `kind`."""
    return method not in getattr(dataset, "__dict__", ()) and getattr(type(dataset), method, None) is getattr(
        kind, method, None
    )


def cache_slot(dataset: CacheDataset, index: int) -> int | None:
    """Where MONAI's `CacheDataset` holds the item for an index, if it does."""
    if dataset.hash_as_key:
        key = dataset.hash_func(dataset.data[index])
        return dataset._hash_keys.index(key) if key in dataset._hash_keys else None
    return index if index % len(dataset) < dataset.cache_num else None


def cached_item(dataset: CacheDataset, slot: int | None) -> Any:
    """What MONAI's `CacheDataset` holds in a slot, loading it if it fills at run time. None if it holds nothing."""
    if slot is None:
        return None
    if (item := dataset._cache[slot]) is None:
        item = dataset._cache[slot] = dataset._load_cache_item(slot)
    return item


def persistent_item(dataset: PersistentDataset, index: int) -> Any:
    """A `PersistentDataset`'s item after the cached transforms, read from its file or computed and written."""
    return dataset._cachecheck(dataset.data[index])
