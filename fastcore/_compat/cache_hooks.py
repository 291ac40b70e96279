"""Bases for fastcore's caches, which connect MONAI's private methods and attributes to names of fastcore's own.

Users subclass MONAI's caches by overriding those private methods, so each stays in the chain of calls.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from fastcore._compat.datasets import CacheDataset, PersistentDataset


def _hook(base: type, name: str, own: str, then: str | None = None) -> Any:
    """A method that calls the subclass's `own`.

    If MONAI's code is not that which `own` stands for, it calls MONAI's, and passes the result through `then`.
    """

    def method(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not self._upstream.reason:
            return getattr(self, own)(*args, *kwargs.values())  # each has one argument
        result = getattr(base, name)(self, *args, **kwargs)
        return getattr(self, then)(result) if then else result

    return method


class CacheDatasetHooks(CacheDataset):
    _accelerator: Callable[[], Any]
    _slot: Callable[..., int | None]
    _load_missing: Callable[..., Any]
    _load_within_budget: Callable[..., Any]

    _transform = _hook(CacheDataset, "_transform", "_read_sample", then="_on_device")
    _fill_cache = _hook(CacheDataset, "_fill_cache", "_fill_slots")
    _load_cache_item = _hook(CacheDataset, "_load_cache_item", "_compute_item")

    def _slot_hashes(self) -> list[bytes]:
        """With `hash_as_key`, the hash of each slot's item."""
        return self._hash_keys[: self.cache_num]


class PersistentDatasetHooks(PersistentDataset):
    _read_item: Callable[..., Any]

    _transform = _hook(PersistentDataset, "_transform", "_read_sample")
    _pre_transform = _hook(PersistentDataset, "_pre_transform", "_compute_item")

    def _cachecheck(self, item_transformed: Any) -> Any:
        """The entries are fastcore's own, whatever MONAI's would be."""
        return self._read_item(item_transformed)

    def _read_as_monai(self, index: int) -> Any:
        return super()._transform(index)

    def _load_item(self, item: Any) -> Any:
        """`_compute_item`, through a subclass's override if there is one."""
        return self._pre_transform(item)

    def _item_loader(self) -> Any:
        """That override or, since `_compute_item` gives MONAI's results, MONAI's own method."""
        method = type(self)._pre_transform
        return PersistentDataset._pre_transform if method is PersistentDatasetHooks._pre_transform else method
