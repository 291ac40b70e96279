"""Bases for fastcore's caches, which connect MONAI's private methods and attributes to names of fastcore's own.

Users subclass MONAI's caches by overriding those private methods, so each stays in the chain of calls.
"""

from __future__ import annotations

from abc import abstractmethod
from typing import Any

from fastcore._compat.dataset_reading import inherits
from fastcore._compat.datasets import CacheDataset, PersistentDataset


class CacheDatasetHooks(CacheDataset):
    @abstractmethod
    def _read_sample(self, index: int) -> Any:
        """What `dataset[index]` returns."""

    @abstractmethod
    def _compute_item(self, index: int) -> Any:
        """The result of the cached transforms."""

    @abstractmethod
    def _fill_slots(self, indices: Any) -> list[Any]:
        """What the slots are to hold."""

    @property
    def _slot_contents(self) -> Any:
        """A list, or a proxy for one, with what each slot holds, or None."""
        return self._cache

    @_slot_contents.setter
    def _slot_contents(self, contents: Any) -> None:
        self._cache = contents

    def _slot_hashes(self) -> list[bytes]:
        """With `hash_as_key`, the hash of each slot's item."""
        return self._hash_keys[: self.cache_num]

    def _load_item(self, index: int) -> Any:
        """`_compute_item`, through a subclass's override if there is one."""
        return self._load_cache_item(index)

    def _users_loader(self) -> Any:
        """That override, or None."""
        return None if inherits(self, CacheDatasetHooks, "_load_cache_item") else self._load_cache_item

    def _transform(self, index: int) -> Any:
        return self._read_sample(index)

    def _load_cache_item(self, idx: int) -> Any:
        return self._compute_item(idx)

    def _fill_cache(self, indices: Any = None) -> list[Any]:
        return self._fill_slots(range(self.cache_num) if indices is None else indices)


class PersistentDatasetHooks(PersistentDataset):
    @abstractmethod
    def _read_sample(self, index: int) -> Any:
        """What `dataset[index]` returns."""

    @abstractmethod
    def _read_item(self, item: Any) -> Any:
        """The result of the cached transforms, from the item's entry if it has one."""

    @abstractmethod
    def _compute_item(self, item: Any) -> Any:
        """The result of the cached transforms."""

    def _load_item(self, item: Any) -> Any:
        """`_compute_item`, through a subclass's override if there is one."""
        return self._pre_transform(item)

    def _item_loader(self) -> Any:
        """That override or, since `_compute_item` gives MONAI's results, MONAI's own method."""
        method = type(self)._pre_transform
        return PersistentDataset._pre_transform if method is PersistentDatasetHooks._pre_transform else method

    def _reads_items_itself(self) -> bool:
        """Whether no subclass has put its own code in the place of `_read_item`."""
        return inherits(self, PersistentDatasetHooks, "_cachecheck")

    def _transform(self, index: int) -> Any:
        is_plain = self._reads_items_itself() and inherits(self, PersistentDatasetHooks, "_post_transform")
        return self._read_sample(index) if is_plain else super()._transform(index)

    def _cachecheck(self, item_transformed: Any) -> Any:
        return self._read_item(item_transformed)

    def _pre_transform(self, item_transformed: Any) -> Any:
        return self._compute_item(item_transformed)
