"""For each kind of data set, how a loader takes its items to the lazy engine in place of calling `dataset[index]`."""

from __future__ import annotations

import functools
from contextlib import suppress
from typing import Any

import torch
from monai import transforms as T

from fastcore._compat import dataset_reading as stock
from fastcore._compat.dataset_reading import applies_transforms_like, first_random, reads_like
from fastcore._compat.datasets import CACHE_ATTRIBUTE
from fastcore._compat.transforms import Compose
from fastcore._lazy.backends import missing_backend
from fastcore._lazy.explain import Explanation
from fastcore._targets.monai.fusing.batch import run_items
from fastcore._targets.monai.fusing.calls import explain_steps, fallbacks_of
from fastcore._targets.monai.fusing.pipeline import Pipeline
from fastcore._targets.monai.fusing.planning import PlannedStep, plan_steps, unsupported_compose_options
from fastcore._targets.monai.rules.label_crop import LABEL_CROPS, candidate_centers
from fastcore._targets.monai.sample import samples_in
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

    def read(self, indices: list[Any]) -> list[Any]:
        """For each index, what `Pipeline.run` would return."""
        return [self.dataset[index] for index in indices]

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

    def __init__(self, dataset: Any) -> None:
        super().__init__(dataset)
        self.fallback_reason = fallback_reason(dataset, self._device())
        if not self.fallback_reason:
            self.pipeline, self.start = Pipeline(fallbacks_of(dataset.transform)), self._first_uncached()

    def read(self, indices: list[Any]) -> list[Any]:
        if self.fallback_reason:
            return super().read(indices)
        steps = plan_steps(self.dataset.transform.transforms[self.start :], self.start)
        return run_items(self.pipeline, steps, map(self._item, indices), self.only_looks_up(), self._holds_arrays())

    def _device(self) -> torch.device | None:
        """Where the items' images lie, unless that is the host."""
        return None

    def _first_uncached(self) -> int:
        return _cached_count(self.dataset)

    def _item(self, index: Any) -> Any:
        """The item after the transforms before `start`."""
        return self.pipeline.run(self._cached_steps, self.dataset.data[index])

    def only_looks_up(self) -> bool:
        """Whether `_item` runs none of the user's code."""
        return type(self.dataset.data) in (list, tuple) and not self.start

    def _holds_arrays(self) -> bool:
        """Whether the items' arrays stay in memory anyway."""
        return False

    @functools.cached_property
    def _cached_steps(self) -> list[PlannedStep]:
        return plan_steps(self.dataset.transform.transforms[: self.start])


class _StockCacheReader(_DatasetReader):
    """For MONAI's `CacheDataset`, and so for its `SmartCacheDataset` and `DecathlonDataset`."""

    def prepare(self) -> None:
        transforms = () if self.fallback_reason else self.dataset.transform.transforms[self.start :]
        crop: Any = next((transform for transform in transforms if type(transform) not in _REORIENTATIONS), None)
        if type(crop) not in LABEL_CROPS:
            return
        for sample in samples_in([self.pipeline.borrow(packed) for packed in self._packed_samples()]):
            with suppress(Exception):  # the sample's own turn raises it, or runs the crop as written
                label = sample.image(crop.label_key)
                if label and label.cached and label.cached.lookups is not None:
                    candidate_centers(crop, sample, label.spatial_shape)

    def _packed_samples(self) -> list[Any]:
        """MONAI's cache has any only under `fastcore.patch`."""
        cache = getattr(self.dataset, CACHE_ATTRIBUTE)
        return [held.sample for held in cache.slots if type(held) is Packed] if type(cache) is PackedList else []

    def _item(self, index: Any) -> Any:
        slot, is_copied = stock.cache_slot(self.dataset, index), self.dataset.copy_cache is True
        if is_copied and (packed := packed_sample(getattr(self.dataset, CACHE_ATTRIBUTE), slot)) is not None:
            return self.pipeline.borrow(packed)
        if (item := stock.cached_item(self.dataset, slot)) is None:
            return super()._item(index)
        return self.pipeline.borrow(item) if is_copied else item

    def only_looks_up(self) -> bool:
        return self._holds_arrays() or super().only_looks_up()

    def _holds_arrays(self) -> bool:
        dataset = self.dataset
        return dataset.cache_num >= len(dataset) and not dataset.runtime_cache and not dataset.hash_as_key


class _CacheReader(_StockCacheReader):
    """For fastcore's `CacheDataset`."""

    def _packed_samples(self) -> list[Any]:
        return self.dataset._held_samples()

    def _device(self) -> torch.device | None:
        return self.dataset._accelerator()

    def _first_uncached(self) -> int:
        return _deterministic_count(self.dataset) if self._device() else super()._first_uncached()

    def _item(self, index: Any) -> Any:
        if (packed := self.dataset._sample(int(index))) is None:
            return _DatasetReader._item(self, index)
        return self.pipeline.borrow(packed)


class _StockPersistentReader(_DatasetReader):
    """For MONAI's `PersistentDataset`, and so for its `LMDBDataset`."""

    def _first_uncached(self) -> int:
        return _deterministic_count(self.dataset)

    def _item(self, index: Any) -> Any:
        return stock.persistent_item(self.dataset, index)

    def only_looks_up(self) -> bool:
        return False


class _PersistentReader(_StockPersistentReader):
    """For fastcore's `PersistentDataset`."""

    def _item(self, index: Any) -> Any:
        if not self.dataset._reads_items_itself():
            return super()._item(index)
        packed = self.dataset._packed(self.dataset.data[index])
        return packed.sample if isinstance(packed, Fresh) else self.pipeline.borrow(packed)

    def _holds_arrays(self) -> bool:
        return self.dataset.cache_dir is not None  # they map the entry's file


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
