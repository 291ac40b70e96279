"""`CacheDataset`, MONAI's and fastcore's: it holds packed samples, and the random transforms read them with no copy."""

from __future__ import annotations

import warnings
import weakref
from collections import ChainMap
from collections.abc import Generator, Sequence
from contextlib import closing
from multiprocessing.pool import ThreadPool
from typing import Any

import numpy as np
import torch
from monai.utils import optional_import

from fastcore._compat import dataset_reading as stock
from fastcore._compat.cache_hooks import CacheDatasetHooks
from fastcore._compat.datasets import CacheDataset, TorchDataset
from fastcore._compat.transforms import Compose
from fastcore._lazy.backends import Backends
from fastcore._lazy.compact import once_per_object
from fastcore._targets.compare import compare
from fastcore._targets.monai.datasets.callers_arrays import CallersArrays, containers_in
from fastcore._targets.monai.datasets.packed_list import PackedList
from fastcore._targets.monai.datasets.storage import Fresh, Stored, restore, unpack
from fastcore._targets.monai.datasets.transforms import fallback_reason, run_random_transforms, run_transforms
from fastcore._targets.monai.sample import borrow
from fastcore._targets.target import Reporter, Target, Unsupported
from fastcore._tree import map_leaves

_SEARCHABLE = (list, tuple, range, np.ndarray, torch.Tensor, TorchDataset)  # where `CallersArrays` finds every array


def held_samples(dataset: Any) -> Any:
    """What each slot holds, packed or not, or None. It is a list, or a proxy for one."""
    cache = getattr(dataset, stock.CACHE)
    return cache.slots if type(cache) is PackedList else cache


def cached_sample(dataset: Any, index: int) -> Any:
    """The result of an item's cached transforms, to be borrowed unless it is `Fresh`. None if it is not cached."""
    is_drop_in = isinstance(dataset, CacheDatasetHooks)
    slot = dataset._slot(index) if is_drop_in else stock.cache_slot(dataset, index)
    sample = None if slot is None else held_samples(dataset)[slot]
    if is_drop_in:
        return dataset._load_missing(index, slot) if sample is None else sample
    if slot is None:
        return None
    if sample is None:  # with runtime_cache
        sample = held_samples(dataset)[slot] = stock.load_item(dataset, slot)
    return sample if dataset.copy_cache is True else Fresh(getattr(dataset, stock.CACHE)[slot])


class Packer:
    """Packs one data set's items. It holds addresses, so it is of no use to a copy of the data set."""

    def __init__(self, dataset: Any, device: torch.device | None = None) -> None:
        self._device = device  # that the images will be moved to
        self._callers, self._exposed = CallersArrays(dataset), CallersArrays(dataset.transform)
        self._tables = containers_in(dataset.transform)
        self._holds_copies = type(held_samples(dataset)) is not list  # as a list does that processes share

    def pack(self, dataset: Any, index: int, item: Any) -> Any:
        """`item` is what the cached transforms have made of the data set's item at `index`."""
        # That item may have been given other arrays since the data set was searched.
        own = CallersArrays(given := dataset.data[index] if type(dataset.data) in (list, tuple) else None)

        def packed(value: Any) -> Any:
            is_moved = isinstance(value, torch.Tensor) and value.dim() > 1 and self._device not in (None, value.device)
            is_callers = not is_moved and not self._holds_copies and (value in self._callers or value in own)
            stored = Stored.of(value, is_callers)
            if stored and is_callers and value in self._exposed:
                stored.is_exposed = True
            return stored or value

        # The caller's containers stay theirs too, unless arrays in them must move.
        is_copied = self._holds_copies or (self._device is not None and self._device.type != "cpu")
        kept = () if is_copied else ChainMap(containers_in(given), self._tables)
        return map_leaves(once_per_object(packed), item, kept=kept)  # an array under two keys stays one array


class _Fill(Target):
    part = "caches"
    is_repeatable = False

    def start(self, reporter: Reporter) -> None:
        self._filled: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        reporter.at_uninstall(self._restore_all)

    def name(self, dataset: Any, /, indices: Any = None) -> str | None:
        # Without random transforms, MONAI hands out the cached item itself, so there is nothing to gain.
        is_copied = dataset.copy_cache is True and stock.first_random(dataset.transform) is not None
        return type(dataset).__name__ if is_copied and dataset.cache_num > 0 else None

    def run(self, reporter: Reporter, dataset: Any, /, indices: Any = None, is_checked: bool = False) -> Any:
        indices = range(dataset.cache_num) if indices is None else indices
        if isinstance(dataset, CacheDatasetHooks):
            return _gathered(dataset._load_within_budget(indices), len(indices), dataset.progress)
        if not stock.reads_like(dataset, CacheDataset, (*stock.TRANSFORMING, stock.FILL_CACHE)):
            raise Unsupported("the subclass fills or reads the cache in its own way")
        if not dataset.as_contiguous:
            raise Unsupported("as_contiguous=False")
        if not isinstance(dataset.data, _SEARCHABLE):
            raise Unsupported(f"its data is a {type(dataset.data).__name__}, whose arrays may change unnoticed")
        self._filled[id(dataset)] = dataset
        return PackedList(_gathered(_load(reporter, dataset, indices, is_checked), len(indices), dataset.progress))

    def run_checked(self, reporter: Reporter, dataset: Any, /, indices: Any = None) -> Any:
        return self.run(reporter, dataset, indices, is_checked=True)

    def _restore_all(self) -> None:
        for dataset in list(self._filled.values()):
            if type(cache := getattr(dataset, stock.CACHE, None)) is PackedList:
                setattr(dataset, stock.CACHE, list(cache))


def _load(reporter: Reporter, dataset: Any, indices: Sequence[int], is_checked: bool) -> Generator[Any, None, None]:
    """Each item is packed as soon as it is loaded, so that few are ever in memory at their full size."""
    packer = Packer(dataset)

    def packed(index: int) -> Any:
        item = stock.load_item(dataset, index)
        sample = packer.pack(dataset, index, item)
        if (is_checked and index == indices[0]) or reporter.takes_check():
            with reporter.checking() as record:
                record(compare(restore(sample), item))
        return sample

    with ThreadPool(dataset.num_workers) as pool:
        yield from pool.imap(packed, indices)


def _gathered(samples: Generator[Any, None, None], count: int, shows_progress: bool) -> list[Any]:
    tqdm, has_tqdm = optional_import("tqdm", name="tqdm")
    if shows_progress and not has_tqdm:
        warnings.warn("tqdm is not installed, so the cache fills without a progress bar", stacklevel=2)
    with closing(samples):
        return list(tqdm(samples, "Loading dataset", count) if shows_progress and has_tqdm and count else samples)


class _Read(Target):
    part = "caches"

    def intercept(self, reporter: Reporter, dataset: Any, /, index: Any) -> Any:
        """The Compose's own target counts and checks the call."""
        is_packed = type(getattr(dataset, stock.CACHE, None)) is PackedList and dataset.copy_cache is True
        start = stock.first_random(compose := dataset.transform) if is_packed else None
        if start is None or (sample := cached_sample(dataset, index)) is None:
            return self.original(dataset, index)
        is_patched = reporter.is_enabled("transforms") and hasattr(Compose.__call__, "original")
        can_borrow = is_patched and type(compose) is Compose and not fallback_reason(dataset)
        return compose(borrow(sample, Backends()) if can_borrow else unpack(sample), start=start)

    def run(self, reporter: Reporter, dataset: Any, /, index: Any) -> Any:
        if (sample := cached_sample(dataset, index)) is None:
            return run_transforms(dataset, dataset.data[index])
        return run_random_transforms(dataset, sample, dataset._accelerator())


FILL = _Fill("monai.data.dataset:CacheDataset._fill_cache")
READ = _Read("monai.data.dataset:CacheDataset._transform")
