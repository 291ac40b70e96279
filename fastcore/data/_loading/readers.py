"""For each kind of data set, how a loader takes its items to the lazy engine in place of calling `dataset[index]`."""

from __future__ import annotations

from contextlib import suppress
from typing import Any

import torch
from monai import transforms as T

from fastcore._compat import dataset_reading as stock
from fastcore._compat.dataset_reading import applies_transforms_like, first_random, reads_like
from fastcore._compat.datasets import CACHE_ATTRIBUTE
from fastcore._compat.transforms import Compose
from fastcore._lazy.backends import Backends, missing_backend
from fastcore._lazy.explain import Explanation
from fastcore._targets.monai.fusing.calls import explain_steps, fallbacks_of
from fastcore._targets.monai.fusing.planning import plan_steps, unsupported_compose_options
from fastcore._targets.monai.rules.label_crop import LABEL_CROPS, candidate_centers
from fastcore._targets.monai.sample import borrow, samples_in
from fastcore._targets.upstream import Upstream
from fastcore.data._cache import CacheDataset
from fastcore.data._caching.packed_list import Packed, PackedList, packed_sample
from fastcore.data._caching.transforms import fallback_reason
from fastcore.data._persistent import PersistentDataset
from fastcore.data._storage import Fresh

# A label's index of its voxels stays valid through these.
_REORIENTATIONS = (T.Flipd, T.RandFlipd, T.RandAxisFlipd, T.Rotate90d, T.RandRotate90d)


class Reader:
    """Reads any data set by indexing it."""

    fallback_reason: str | None = "the data set's class reads samples in its own way"

    def __init__(self, dataset: Any) -> None:
        self.dataset = dataset

    def item(self, index: Any, backends: Backends) -> tuple[Any, int]:
        """Without a `fallback_reason`: an item, and the index of the first transform that it has yet to take."""
        return self.dataset.data[index], 0

    def only_looks_up(self) -> bool:
        """Whether `item` runs none of the user's code."""
        return type(self.dataset.data) in (list, tuple)

    def prepare(self) -> None:
        """Do now, in the main process, what each worker process would otherwise do in each epoch."""

    def explain(self) -> Explanation:
        dataset, compose = self.dataset, getattr(self.dataset, "transform", None)
        if not isinstance(compose, Compose):
            return Explanation()
        # Whoever calls them, fastcore's data sets fuse what they run, and so does fastcore's Compose.
        filling: str | None = "MONAI's data set fills its cache"
        reading = self.fallback_reason
        if isinstance(dataset, (CacheDataset, PersistentDataset)):
            filling = fallback_reason(dataset)
            if any(applies_transforms_like(dataset, kind) for kind in (CacheDataset, PersistentDataset)):
                reading = reading and filling
        elif getattr(compose, "_stock_class", None) is Compose:
            filling = unsupported_compose_options(compose, compose.lazy) or missing_backend()
            reading = reading and filling
        steps, fallbacks, count = plan_steps(compose.transforms), fallbacks_of(compose), _cached_count(dataset)
        cached = explain_steps(steps[:count], fallbacks, filling, cached=True)
        return Explanation(cached + explain_steps(steps[count:], fallbacks, reading))


class _DatasetReader(Reader):
    """For MONAI's `Dataset`."""

    upstream = Upstream(stock.Dataset)

    def __init__(self, dataset: Any) -> None:
        super().__init__(dataset)
        self.fallback_reason = self.upstream.reason or fallback_reason(dataset, self._device())
        if not self.fallback_reason:
            self.start = self._first_uncached()

    def _device(self) -> torch.device | None:
        """Where the items' images lie, unless that is the host."""
        return None

    def _first_uncached(self) -> int:
        return _cached_count(self.dataset)


class _StockCacheReader(_DatasetReader):
    """For MONAI's `CacheDataset`, and so for its `SmartCacheDataset` and `DecathlonDataset`."""

    upstream = Upstream(stock.CacheDataset)

    def prepare(self) -> None:
        transforms = () if self.fallback_reason else self.dataset.transform.transforms[self.start :]
        crop: Any = next((transform for transform in transforms if type(transform) not in _REORIENTATIONS), None)
        if type(crop) not in LABEL_CROPS:
            return
        for sample in samples_in(borrow(list(self._packed_samples()), Backends())):
            with suppress(Exception):  # the sample's own turn raises it, or runs the crop as written
                label = sample.image(crop.label_key)
                if label and label.cached and label.cached.lookups is not None:
                    candidate_centers(crop, sample, label.spatial_shape)

    def _packed_samples(self) -> list[Any]:
        """MONAI's cache has any only under `fastcore.patch`."""
        cache = getattr(self.dataset, CACHE_ATTRIBUTE)
        return [held.sample for held in cache.slots if type(held) is Packed] if type(cache) is PackedList else []

    def item(self, index: Any, backends: Backends) -> tuple[Any, int]:
        slot, is_copied = stock.cache_slot(self.dataset, index), self.dataset.copy_cache is True
        if is_copied and (packed := packed_sample(getattr(self.dataset, CACHE_ATTRIBUTE), slot)) is not None:
            return borrow(packed, backends), self.start
        if (item := stock.cached_item(self.dataset, slot)) is None:
            return super().item(index, backends)
        return borrow(item, backends) if is_copied else item, self.start

    def only_looks_up(self) -> bool:
        dataset = self.dataset
        is_listed = dataset.cache_num >= len(dataset) or super().only_looks_up()
        return is_listed and not dataset.runtime_cache and not dataset.hash_as_key


class _CacheReader(_StockCacheReader):
    """For fastcore's `CacheDataset`."""

    def _packed_samples(self) -> list[Any]:
        return self.dataset._held_samples()

    def _device(self) -> torch.device | None:
        return self.dataset._accelerator()

    def _first_uncached(self) -> int:
        return _deterministic_count(self.dataset) if self._device() else super()._first_uncached()

    def item(self, index: Any, backends: Backends) -> tuple[Any, int]:
        if (packed := self.dataset._sample(int(index))) is None:
            return Reader.item(self, index, backends)
        return borrow(packed, backends), self.start


class _StockPersistentReader(_DatasetReader):
    """For MONAI's `PersistentDataset`, and so for its `LMDBDataset`."""

    upstream = Upstream(stock.PersistentDataset)

    def _first_uncached(self) -> int:
        return _deterministic_count(self.dataset)

    def item(self, index: Any, backends: Backends) -> tuple[Any, int]:
        return stock.persistent_item(self.dataset, index), self.start

    def only_looks_up(self) -> bool:
        return False


class _PersistentReader(_StockPersistentReader):
    """For fastcore's `PersistentDataset`."""

    def item(self, index: Any, backends: Backends) -> tuple[Any, int]:
        if not self.dataset._reads_items_itself():
            return super().item(index, backends)
        packed = self.dataset._packed(self.dataset.data[index])
        return packed.sample if isinstance(packed, Fresh) else borrow(packed, backends), self.start


_READERS = {
    CacheDataset: _CacheReader,
    PersistentDataset: _PersistentReader,
    stock.CacheDataset: _StockCacheReader,
    stock.PersistentDataset: _StockPersistentReader,
    stock.Dataset: _DatasetReader,
}


def reader_for(dataset: Any) -> Reader:
    return next((reader for kind, reader in _READERS.items() if reads_like(dataset, kind)), Reader)(dataset)


def _deterministic_count(dataset: Any) -> int:
    start = first_random(dataset.transform)
    return len(dataset.transform.transforms) if start is None else start


def _cached_count(dataset: Any) -> int:
    """How many of the first transforms have their result kept, for at least one item."""
    is_in_memory = isinstance(dataset, stock.CacheDataset) and dataset.cache_num > 0
    is_on_disk = isinstance(dataset, stock.PersistentDataset) and dataset.cache_dir is not None
    return _deterministic_count(dataset) if is_in_memory or is_on_disk else 0
