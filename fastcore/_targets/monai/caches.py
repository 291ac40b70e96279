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
from fastcore._lazy.backends import Backends
from fastcore._targets.compare import compare
from fastcore._targets.monai.sample import borrow
from fastcore._targets.subclasses import is_drop_in
from fastcore._targets.target import Reporter, Target, Unsupported
from fastcore._tree import leaves
from fastcore.data._caching.callers_arrays import CallersArrays
from fastcore.data._caching.packed_list import Packed, PackedList, packed_sample
from fastcore.data._caching.transforms import fallback_reason
from fastcore.data._storage import pack, unpack

_SEARCHABLE = (list, tuple, range, np.ndarray, Tensor, TorchDataset)  # where `CallersArrays` finds every array


class _Fill(Target):
    part = "caches"
    is_repeatable = False

    def start(self, reporter: Reporter) -> None:
        self._filled: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        reporter.at_uninstall(self._unpack_all)

    def name(self, dataset: Any, /, *args: Any, **kwargs: Any) -> str | None:
        # Without random transforms, MONAI hands out the cached item itself, so there is nothing to gain.
        is_copied = dataset.copy_cache is True and first_random(dataset.transform) is not None
        return type(dataset).__name__ if is_copied and dataset.cache_num > 0 and not is_drop_in(dataset) else None

    def run(self, reporter: Reporter, dataset: Any, /, *args: Any, is_checked: bool = False, **kwargs: Any) -> Any:
        if not applies_transforms_like(dataset, CacheDataset) or not inherits(dataset, CacheDataset, stock.FILL_CACHE):
            raise Unsupported("the subclass fills or reads the cache in its own way")
        if not dataset.as_contiguous:
            raise Unsupported("as_contiguous=False")
        if not isinstance(dataset.data, _SEARCHABLE):
            raise Unsupported(f"its data is a {type(dataset.data).__name__}, whose arrays may change unnoticed")
        callers_arrays = CallersArrays(dataset)

        def packed(item: Any) -> Any:
            if item is None or any(value in callers_arrays for value in leaves(item)):
                reporter.note("items that share memory with the program's arrays are kept as they are")
                return item
            nonlocal is_checked
            sample = pack(item)
            if is_checked or reporter.takes_check():
                is_checked = False
                with reporter.checking() as record:
                    record(compare(unpack(sample), item))
            return Packed(sample)

        self._filled[id(dataset)] = dataset
        return PackedList(self.original(stock.WithEachLoadedItem(dataset, packed), *args, **kwargs))

    def run_checked(self, reporter: Reporter, /, *args: Any, **kwargs: Any) -> Any:
        return self.run(reporter, *args, **kwargs, is_checked=True)

    def _unpack_all(self) -> None:
        for dataset in list(self._filled.values()):
            if type(cache := getattr(dataset, CACHE_ATTRIBUTE, None)) is PackedList:
                setattr(dataset, CACHE_ATTRIBUTE, list(cache))


class _Read(Target):
    """Gives the random transforms a packed item, in place of MONAI's deep copy of an ordinary one."""

    part = "caches"

    def intercept(self, reporter: Reporter, dataset: Any, /, index: Any) -> Any:
        cache = getattr(dataset, CACHE_ATTRIBUTE, None)
        sample = packed_sample(cache, cache_slot(dataset, index)) if type(cache) is PackedList else None
        start = None if sample is None else first_random(dataset.transform)
        if start is None or dataset.copy_cache is not True:
            return self.original(dataset, index)
        is_replaced = reporter.is_enabled("transforms")
        can_borrow = is_replaced and type(dataset.transform) is Compose and not fallback_reason(dataset)
        return dataset.transform(borrow(sample, Backends()) if can_borrow else unpack(sample), start=start)


_Fill("monai.data.dataset:CacheDataset._fill_cache")
_Read("monai.data.dataset:CacheDataset._transform")
