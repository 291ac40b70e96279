"""MONAI's `CacheDataset`: it holds its items in their narrowest dtypes, and reads them without a copy."""

from __future__ import annotations

import weakref
from typing import Any

import numpy as np
from torch import Tensor

from fastcore._compat import monai_patch_points as stock
from fastcore._compat.dataset_reading import applies_transforms_like, cache_slot, first_random, inherits
from fastcore._compat.datasets import CACHE_ATTRIBUTE, CacheDataset, TorchDataset
from fastcore._compat.transforms import Compose
from fastcore._tree import leaves
from fastcore.data._caching.callers_arrays import CallersArrays
from fastcore.data._caching.packed_list import Packed, PackedList, packed_sample
from fastcore.data._caching.transforms import fallback_reason
from fastcore.data._storage import pack, unpack
from fastcore.patch._compare import compare
from fastcore.patch._drop_ins import is_drop_in
from fastcore.patch._log import Entry
from fastcore.patch._replacement import Replacement, Unsupported, checking
from fastcore.patch._session import Session

_SEARCHABLE = (list, tuple, range, np.ndarray, Tensor, TorchDataset)  # where `CallersArrays` finds every array


def apply(session: Session) -> None:
    if session.is_enabled("caches"):
        _Fill(session, stock.fill_cache).start()
        _Read(session, stock.read_cached_sample).start()


class _Fill(Replacement):
    part = "caches"
    is_repeatable = False

    def start(self) -> None:
        super().start()
        self._filled: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self.session.undo.callback(self._unpack_all)

    def name(self, dataset: Any, /, *args: Any, **kwargs: Any) -> str | None:
        # Without random transforms, MONAI hands out the cached item itself, so there is nothing to gain.
        is_copied = dataset.copy_cache is True and first_random(dataset.transform) is not None
        return type(dataset).__name__ if is_copied and dataset.cache_num > 0 and not is_drop_in(dataset) else None

    def run(self, entry: Entry, dataset: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not applies_transforms_like(dataset, CacheDataset) or not inherits(dataset, CacheDataset, stock.FILL_CACHE):
            raise Unsupported("the subclass fills or reads the cache in its own way")
        if not dataset.as_contiguous:
            raise Unsupported("as_contiguous=False")
        if not isinstance(dataset.data, _SEARCHABLE):
            raise Unsupported(f"its data is a {type(dataset.data).__name__}, whose arrays may change unnoticed")
        callers_arrays = CallersArrays(dataset)

        def packed(item: Any) -> Any:
            if item is None or any(value in callers_arrays for value in leaves(item)):
                entry.note("items that share memory with the program's arrays are kept as they are")
                return item
            sample = pack(item)
            if self.session.is_check_due(entry):
                with checking(self.session, entry) as record:
                    record(compare(unpack(sample), item))
            return Packed(sample)

        self._filled[id(dataset)] = dataset
        return PackedList(self.original(stock.WithEachLoadedItem(dataset, packed), *args, **kwargs))

    run_checked = run

    def _unpack_all(self) -> None:
        for dataset in list(self._filled.values()):
            if type(cache := getattr(dataset, CACHE_ATTRIBUTE, None)) is PackedList:
                setattr(dataset, CACHE_ATTRIBUTE, list(cache))


class _Read(Replacement):
    """Gives the random transforms a packed item, in place of MONAI's deep copy of an ordinary one."""

    def call(self, dataset: Any, /, index: Any) -> Any:
        cache = getattr(dataset, CACHE_ATTRIBUTE, None)
        sample = packed_sample(cache, cache_slot(dataset, index)) if type(cache) is PackedList else None
        start = None if sample is None else first_random(dataset.transform)
        if start is None or dataset.copy_cache is not True:
            return self.original(dataset, index)
        is_replaced = self.session.is_enabled("transforms") and not self.session.thread.runs_stock
        can_borrow = is_replaced and type(dataset.transform) is Compose and not fallback_reason(dataset)
        return dataset.transform(Packed(sample) if can_borrow else unpack(sample), start=start)
