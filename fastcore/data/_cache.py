"""The in-memory cache."""

from __future__ import annotations

import functools
import itertools
import os
import traceback
from collections import Counter, deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from typing import Any

import torch
from monai.transforms.utils import convert_to_contiguous

from fastcore._compat.cache_hooks import CacheDatasetHooks
from fastcore._compat.dataset_reading import CACHE, LOAD_ITEM, first_random, load_item, reads_like
from fastcore._memory import is_out_of_memory
from fastcore._targets.monai.datasets.memory_cache import FILL, READ, Packer, cached_sample, held_samples
from fastcore._targets.monai.datasets.readers import MEMORY_CACHE
from fastcore._targets.monai.datasets.storage import arrays_of, restore
from fastcore._targets.monai.datasets.transforms import run_cached_transforms
from fastcore._targets.subclasses import with_stock_signature
from fastcore.data._budget import HOST, Budget, resolve_device
from fastcore.data._caching.repeated_items import content_digest, first_listings, give_equal_results
from fastcore.data._cuda_threads import cuda_thread_initializer
from fastcore.data._loading.transfer import to_device


@dataclass(frozen=True)
class CacheInfo:
    """The size of a cache's arrays, and where they lie.

    Args:
        items: The number of cached items.
        spilled: How many of them are meant for a GPU, but wait in host memory.
        bytes_by_device: The bytes held on each device.
        original_bytes: The bytes that the same arrays take in their own dtypes.
    """

    items: int
    spilled: int
    bytes_by_device: dict[str, int]
    original_bytes: int

    @property
    def nbytes(self) -> int:
        """The bytes held on all devices."""
        return sum(self.bytes_by_device.values())

    def __str__(self) -> str:
        places = " and ".join(f"{size / 1e6:.1f} MB on {device}" for device, size in self.bytes_by_device.items())
        return f"{self.items} items in {places or '0 MB'}, from {self.original_bytes / 1e6:.1f} MB"


def _is_spilled(sample: Any) -> bool:
    return any(stored.values.device != stored.device for stored in arrays_of(sample))


def _release(future: Future[Any]) -> None:
    """Waits for an item, and frees the GPU memory that it holds."""
    error = future.exception()
    for stored in () if error else arrays_of(future.result()):
        stored.move(HOST)
    while error:
        traceback.clear_frames(error.__traceback__)
        error = error.__cause__


@with_stock_signature
class CacheDataset(CacheDatasetHooks):
    """A drop-in for ``monai.data.CacheDataset`` that takes less memory, and fuses its transforms.

    Masks and other arrays of whole numbers are held in the narrowest dtype that loses nothing, and come back in
    their own. A sample never shares memory with the cache, so no transform can damage it. As in MONAI, an input array
    that passes through the cached transforms unchanged is not copied, and may be updated in place between epochs.

    Args:
        data: The items, such as dictionaries of file names or of ``(C, H, W[, D])`` arrays.
        transform: A ``Compose`` or a list of transforms. Those before the first random one are cached.
        cache_num: The most items to cache.
        cache_rate: The largest share of the items to cache.
        num_workers: The number of threads that fill the cache. ``None`` is one for each CPU.
        progress: Whether to show a progress bar while it fills.
        copy_cache: Accepted, with no effect.
        as_contiguous: Whether to make the cached arrays contiguous.
        hash_as_key: Whether to look items up by ``hash_func`` of their content, and not by their index.
        hash_func: Gives the bytes that identify an item.
        runtime_cache: As in MONAI: cache each item on its first use, and not at the start.
        device: Hold the cached images and masks there, and return them there.
        cache_bytes: The most to hold on a GPU, by default half of its free memory. The rest waits in host memory.
            For a cache in host memory there is no default, and the rest is not cached.
        fuse: With ``False``, the transforms run as MONAI wrote them.

    Example:
        >>> import torch
        >>> from monai.transforms import AsDiscreted, RandSpatialCropd
        >>> items = [{"label": torch.rand(1, 32, 32, 32)} for _ in range(2)]
        >>> steps = [AsDiscreted("label", threshold=0.5), RandSpatialCropd("label", 8)]
        >>> dataset = CacheDataset(items, steps, progress=False)
        >>> tuple(dataset[0]["label"].shape), dataset.cache_info().nbytes
        ((1, 8, 8, 8), 65536)
    """

    _upstream = MEMORY_CACHE

    # Defaults, for a pickle that lacks these.
    fuse = True
    _first_listings: dict[int, int] = {}  # noqa: RUF012
    _packer: Packer | None = None

    def __init__(
        self,
        *args: Any,
        device: torch.device | str | int | None = None,
        cache_bytes: int | None = None,
        fuse: bool = True,
        **kwargs: Any,
    ) -> None:
        if cache_bytes is not None and not cache_bytes >= 0:
            raise ValueError(f"cache_bytes must be 0 or more, or None for the default; got {cache_bytes}")
        self.device, self.cache_bytes, self.fuse = resolve_device(device), cache_bytes, fuse
        super().__init__(*args, **kwargs)

    def set_data(self, data: Sequence[Any]) -> None:
        """Replace the items, and fill the cache again.

        Args:
            data: The new items.
        """
        setattr(self, CACHE, [])  # frees the GPU before its room is measured
        self._budget, self._packer = Budget(self.device, self.cache_bytes), None
        # A subclass's own loading may depend on the index.
        is_by_item = type(data) in (list, tuple) and reads_like(self, CacheDataset, [LOAD_ITEM])
        self._first_listings = first_listings(data) if is_by_item and not self.hash_as_key else {}
        super().set_data(data)
        if not self._upstream.reason:
            self._slots = {key: slot for slot, key in enumerate(self._slot_hashes())}
        if self._accelerator() and (info := self.cache_info()).spilled:
            self._budget.report(f"{info.spilled} items did not fit on the GPU, and wait in host memory. Cached: {info}")

    def cache_info(self) -> CacheInfo:
        """Measure the cache.

        Returns:
            How much it holds now, and on which devices.
        """
        samples = [sample for sample in held_samples(self)[:] if sample is not None]
        arrays = arrays_of(samples)  # an item that is listed twice counts once
        held: Counter[str] = Counter()
        for stored in arrays:
            held[str(stored.values.device)] += stored.values.nbytes
        original = sum(stored.values.numel() * stored.dtype.itemsize for stored in arrays)
        return CacheInfo(len(samples), sum(map(_is_spilled, samples)), dict(held), original)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_packer"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if self._upstream.reason:  # MONAI's code will read the cache
            held_samples(self)[:] = [restore(sample) for sample in held_samples(self)]

    def _accelerator(self) -> torch.device | None:
        """Where samples come back, unless that is the host."""
        return next((device for device in (self.device, *self._budget.left) if device not in (None, HOST)), None)

    def _fill_slots(self, indices: Any = None) -> list[Any]:
        return FILL(self, indices)

    def _read_sample(self, index: int) -> Any:
        return READ(self, index)

    def _on_device(self, sample: Any) -> Any:
        return to_device(sample, self.device) if self.device else sample

    def _load_within_budget(self, indices: Sequence[int]) -> Iterator[Any]:
        """Packed samples in order, each on its device, until the cache is full."""
        admitted: dict[int, Any] = {}
        with closing(self._load_each_once(indices)) as samples:
            for count, sample in enumerate(samples):
                if id(sample) not in admitted and not self._budget.admit(sample):
                    self.cache_num = count
                    self._budget.report(f"cache_bytes holds {count} of {len(indices)} items; the rest load on each use")
                    return
                admitted[id(sample)] = sample
                yield sample

    def _load_each_once(self, indices: Sequence[int]) -> Any:
        """Packed samples in order. An item that is listed again gives the same object, if its result is the same."""
        wanted, is_sure = set(indices), self._repeats_give_equal_results()
        repeats = {index: first for index, first in self._first_listings.items() if first in wanted}
        originals = set(repeats.values())
        earlier: dict[int, tuple[Any, str | None]] = {}
        with closing(self._load_all([index for index in indices if not (is_sure and index in repeats)])) as samples:
            for index in indices:
                if is_sure and index in repeats:
                    yield earlier[repeats[index]][0]
                    continue
                sample = next(samples)
                digest = None if is_sure or not (index in repeats or index in originals) else content_digest(sample)
                if index in originals:
                    earlier[index] = sample, digest
                elif digest and digest == earlier[repeats[index]][1]:
                    sample = earlier[repeats[index]][0]
                yield sample

    def _repeats_give_equal_results(self) -> bool:
        return give_equal_results(self.transform.transforms[: first_random(self.transform)])

    def _load_all(self, indices: Sequence[int]) -> Any:
        """Packed samples in order. Few are being loaded at once, since they count against no budget yet."""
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

    def _compute_item(self, index: int) -> Any:
        item = run_cached_transforms(self, self.data[index])
        return convert_to_contiguous(item, memory_format=torch.contiguous_format) if self.as_contiguous else item

    def _packed(self, index: int) -> Any:
        self._packer = self._packer or Packer(self, self.device)
        return self._packer.pack(self, index, load_item(self, index))

    def _load_missing(self, index: int, slot: int | None) -> Any:
        """The packed sample for an empty slot, as with runtime_cache. Without a slot, only if it is bound for a GPU."""
        if slot is None and self.device in (None, HOST):
            return None
        if slot in self._first_listings and self._repeats_give_equal_results():
            return cached_sample(self, self._first_listings[slot])
        sample = self._budget.retrying(functools.partial(self._packed, index))
        self._budget.aim(sample)
        if slot is None:
            return sample
        if admitted := self._budget.admit(sample):
            held_samples(self)[slot] = sample
        if not admitted or _is_spilled(sample):
            self._budget.report(
                "the cache has reached its budget; further items wait in host memory or load on each use"
            )
        return sample

    def _slot(self, index: int) -> int | None:
        """Where the cache holds this item, if it does."""
        if self.hash_as_key:
            return self._slots.get(self.hash_func(self.data[index]))
        if not -(count := len(self.data)) <= index < count:
            raise IndexError(f"index {index} is out of range for a data set of {count} items")
        return index % count if index % count < self.cache_num else None
