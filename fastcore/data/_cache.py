"""The in-memory cache."""

from __future__ import annotations

import functools
import itertools
import os
import sys
import traceback
import warnings
from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from typing import Any

import monai.data
import torch
from monai.data.utils import pickle_hashing
from monai.utils import optional_import

from fastcore.data._budget import HOST, Budget, arrays_of, is_out_of_memory, resolve_device
from fastcore.data._cuda_threads import cuda_thread_initializer
from fastcore.data._storage import pack
from fastcore.data._tail import run_tail


@dataclass(frozen=True)
class CacheInfo:
    """The size of a cache's arrays, and where they live."""

    items: int
    spilled: int  # items that are meant for a GPU, but wait in host memory
    bytes_by_device: dict[str, int]
    original_bytes: int  # before narrowing

    @property
    def nbytes(self) -> int:
        return sum(self.bytes_by_device.values())

    def __str__(self) -> str:
        places = " and ".join(f"{size / 1e6:.1f} MB on {device}" for device, size in self.bytes_by_device.items())
        return f"{self.items} items in {places or '0 MB'}, from {self.original_bytes / 1e6:.1f} MB"


def _release(future: Future[Any]) -> None:
    """Waits for an item, and frees the GPU memory that it holds."""
    error = future.exception()
    for stored in () if error else arrays_of(future.result()):
        stored.values = stored.values.to(HOST)
    while error:
        traceback.clear_frames(error.__traceback__)
        error = error.__cause__


class CacheDataset(monai.data.CacheDataset):
    """``monai.data.CacheDataset``, with its arguments and its samples.

    Masks and other arrays of whole numbers are held in the narrowest dtype that loses nothing, and come back in
    their own. A sample never shares memory with the cache, whatever ``copy_cache`` says, so nothing can damage it.

    Args:
        device: hold the cached images and masks there, and return them there.
        cache_bytes: the most to hold on a GPU, by default half of its free memory. The rest waits in host memory.
            For a cache in host memory there is no default, and the rest is not cached.
    """

    def __init__(
        self,
        data: Sequence[Any],
        transform: Sequence[Callable[..., Any]] | Callable[..., Any] | None = None,
        cache_num: int = sys.maxsize,
        cache_rate: float = 1.0,
        num_workers: int | None = 1,
        progress: bool = True,
        copy_cache: bool = True,
        as_contiguous: bool = True,
        hash_as_key: bool = False,
        hash_func: Callable[..., bytes] = pickle_hashing,
        runtime_cache: Any = False,
        *,
        device: torch.device | str | int | None = None,
        cache_bytes: int | None = None,
    ) -> None:
        if cache_bytes is not None and not cache_bytes >= 0:
            raise ValueError(f"cache_bytes must be 0 or more, or None for the default; got {cache_bytes}")
        self.device, self.cache_bytes = resolve_device(device), cache_bytes
        super().__init__(
            data,
            transform,
            cache_num,
            cache_rate,
            num_workers,
            progress,
            copy_cache,
            as_contiguous,
            hash_as_key,
            hash_func,
            runtime_cache,
        )

    def set_data(self, data: Sequence[Any]) -> None:
        """Replace the data, and fill the cache again."""
        self._cache = []  # frees the GPU before its room is measured
        self._budget = Budget(self.device, self.cache_bytes)
        super().set_data(data)
        self._slots = {key: slot for slot, key in enumerate(self._hash_keys[: self.cache_num])}

    def cache_info(self) -> CacheInfo:
        """How much the cache holds now, and on which devices."""
        samples = [arrays_of(sample) for sample in self._cache[:] if sample is not None]
        held: Counter[str] = Counter()
        for stored in itertools.chain(*samples):
            held[str(stored.values.device)] += stored.values.nbytes
        spilled = sum(any(stored.values.device != stored.device for stored in arrays) for arrays in samples)
        original = sum(stored.values.numel() * stored.dtype.itemsize for stored in itertools.chain(*samples))
        return CacheInfo(len(samples), spilled, dict(held), original)

    def _accelerator(self) -> torch.device | None:
        """Where samples come back, unless that is the host."""
        return next((device for device in (self.device, *self._budget.left) if device not in (None, HOST)), None)

    def _fill_cache(self, indices: Any = None) -> list[Any]:
        indices = range(self.cache_num) if indices is None else indices
        tqdm, has_tqdm = optional_import("tqdm", name="tqdm")
        if self.progress and not has_tqdm:
            warnings.warn("tqdm is not installed, so the cache fills without a progress bar", stacklevel=2)
        self._cache = []
        with closing(self._load_all(indices)) as samples:
            shown = self.progress and has_tqdm and len(indices) > 0
            for sample in tqdm(samples, total=len(indices), desc="Loading dataset") if shown else samples:
                if not self._budget.admit(sample):
                    break
                self._cache.append(sample)
        self.cache_num = len(self._cache)
        if self.cache_num < len(indices):
            self._budget.report(
                f"cache_bytes holds {self.cache_num} of {len(indices)} items; the rest load on each use"
            )
        elif self._accelerator() and (info := self.cache_info()).spilled:
            self._budget.report(f"{info.spilled} items did not fit on the GPU, and wait in host memory. Cached: {info}")
        return self._cache

    def _load_all(self, indices: Sequence[int]) -> Any:
        """Packed samples in order. Few are in the making at once, since they count against no budget yet."""
        workers = self.num_workers or os.cpu_count() or 1
        waiting: Iterator[int] = iter(indices)
        pending: deque[Future[Any]] = deque()
        pool = ThreadPoolExecutor(workers, "fastcore-cache", cuda_thread_initializer(self.device))
        try:
            for index in indices:
                pending.extend(
                    pool.submit(self._packed, i) for i in itertools.islice(waiting, 2 * workers - len(pending))
                )
                future = pending.popleft()
                if is_out_of_memory(future.exception()):
                    for other in (future, *pending):
                        _release(other)
                    self._budget.shrink()
                    yield self._budget.retrying(functools.partial(self._packed, index))
                else:
                    yield future.result()
        finally:
            pool.shutdown(cancel_futures=True)

    def _packed(self, index: int) -> Any:
        return pack(self._load_cache_item(index))

    def _transform(self, index: int) -> Any:
        if self._slot(index) is None and self.device in (None, HOST):
            return monai.data.Dataset._transform(self, index)
        return run_tail(self.transform, self._sample(index))

    def _sample(self, index: int) -> Any:
        """The packed result of the cached transforms, whether the cache holds it or not."""
        slot = self._slot(index)
        sample = None if slot is None else self._cache[slot]
        if sample is None:
            sample = self._budget.retrying(functools.partial(self._packed, index))
            self._budget.aim(sample)
            if slot is not None:
                self._keep(slot, sample)
        return sample

    def _keep(self, slot: int, sample: Any) -> None:
        """With runtime_cache, items arrive on first use."""
        if admitted := self._budget.admit(sample):
            self._cache[slot] = sample
        if not admitted or any(stored.values.device != stored.device for stored in arrays_of(sample)):
            self._budget.report(
                "the cache has reached its budget; further items wait in host memory or load on each use"
            )

    def _slot(self, index: int) -> int | None:
        """Where the cache holds this item, if it does."""
        if self.hash_as_key:
            return self._slots.get(self.hash_func(self.data[index]))
        if not -len(self) <= index < len(self):
            raise IndexError(f"index {index} is out of range for a data set of {len(self)} items")
        slot = index % len(self)
        return slot if slot < self.cache_num else None
