"""How MONAI's data sets get from an index to the item that their random transforms are given."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from monai.transforms import RandomizableTrait, Transform

CACHE = "_cache"  # the attribute in which a `CacheDataset` holds its items
# The methods that a subclass may override.
FILL_CACHE, LOAD_ITEM, READ_ENTRY, APPLY_RANDOM = "_fill_cache", "_load_cache_item", "_cachecheck", "_post_transform"
TRANSFORMING = ("_transform", APPLY_RANDOM)  # those that apply the random transforms


def first_random(compose: Any) -> int | None:
    """The index of the first transform whose result MONAI's caches do not keep, if there is one."""
    return compose.get_index_of_first(lambda t: isinstance(t, RandomizableTrait) or not isinstance(t, Transform))


def reads_like(
    dataset: Any, kind: type, methods: Iterable[str] = ("__getitem__", "__getitems__", *TRANSFORMING)
) -> bool:
    """Whether a data set is a `kind`, and neither its class nor the object has replaced, or added, these methods."""
    return isinstance(dataset, kind) and all(
        name not in vars(dataset) and getattr(type(dataset), name, None) is getattr(kind, name, None)
        for name in methods
    )


def cache_slot(dataset: Any, index: int) -> int | None:
    """Where MONAI's `CacheDataset` holds the item for an index, if it does."""
    if dataset.hash_as_key:
        key = dataset.hash_func(dataset.data[index])
        return dataset._hash_keys.index(key) if key in dataset._hash_keys else None
    return index if index % len(dataset) < dataset.cache_num else None


def load_item(dataset: Any, index: int) -> Any:
    """A `CacheDataset`'s item after the cached transforms, computed now."""
    return dataset._load_cache_item(index)


def persistent_item(dataset: Any, index: int) -> Any:
    """A `PersistentDataset`'s item after the cached transforms, read from its file or computed and written."""
    return dataset._cachecheck(dataset.data[index])
