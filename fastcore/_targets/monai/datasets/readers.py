"""How a loader takes a data set's items to the lazy engine, in place of calling `dataset[index]`."""

from __future__ import annotations

from contextlib import suppress
from typing import Any

from monai import transforms as T

from fastcore._compat import dataset_reading as stock
from fastcore._compat.cache_hooks import CacheDatasetHooks, PersistentDatasetHooks
from fastcore._compat.datasets import CacheDataset, Dataset, PersistentDataset
from fastcore._compat.transforms import Compose
from fastcore._lazy.backends import Backends, missing_backend
from fastcore._lazy.explain import Explanation
from fastcore._targets.monai.datasets.memory_cache import cached_sample, held_samples
from fastcore._targets.monai.datasets.storage import Fresh
from fastcore._targets.monai.datasets.transforms import fallback_reason
from fastcore._targets.monai.fusing.calls import explain_steps, fallbacks_of
from fastcore._targets.monai.fusing.planning import flattened, plan_steps, unsupported_compose_options
from fastcore._targets.monai.rules.forms import array_form
from fastcore._targets.monai.rules.label_crop import LABEL_CROPS, candidate_centers
from fastcore._targets.monai.sample import borrow, samples_in
from fastcore._targets.upstream import Upstream

MEMORY_CACHE, DISK_CACHE = Upstream(CacheDataset), Upstream(PersistentDataset)

# The classes whose way from an index to a sample is known, each with the code of MONAI's that it stands for. They cover
# subclasses such as `SmartCacheDataset`, `DecathlonDataset` and `LMDBDataset`.
_KINDS = {
    CacheDatasetHooks: MEMORY_CACHE,
    PersistentDatasetHooks: DISK_CACHE,
    CacheDataset: MEMORY_CACHE,
    PersistentDataset: DISK_CACHE,
    Dataset: Upstream(Dataset),
}

# A label's index of its voxels stays valid through these.
_REORIENTATIONS = (T.Flipd, T.RandFlipd, T.RandAxisFlipd, T.Rotate90d, T.RandRotate90d)


class Reader:
    """With a `fallback_reason`, the data set has to be indexed, and only `prepare` and `explain` may be called."""

    def __init__(self, dataset: Any) -> None:
        self.dataset, self.start = dataset, 0  # the first transform that a cached item has yet to take
        self._kind = kind = next((kind for kind in _KINDS if stock.reads_like(dataset, kind)), None)
        self._is_in_memory = kind in (CacheDatasetHooks, CacheDataset)
        device = dataset._accelerator() if kind is CacheDatasetHooks else None
        self.upstream = _KINDS[kind] if kind else None
        self.fallback_reason: str | None = "the data set's class reads samples in its own way"
        if self.upstream:
            self.fallback_reason = self.upstream.reason or fallback_reason(dataset, device)
        if not self.fallback_reason and kind is not Dataset:
            # Items that are bound for a GPU, or could be on disk, take those transforms apart even if none is kept.
            self.start = _cached_count(dataset, always=bool(device) or not self._is_in_memory)

    def item(self, index: Any, backends: Backends) -> tuple[Any, int]:
        """An item, and the index of the first transform that it has yet to take."""
        dataset = self.dataset
        if self._is_in_memory:
            sample = cached_sample(dataset, int(index))
        elif self._kind is PersistentDatasetHooks and stock.reads_like(dataset, self._kind, [stock.READ_ENTRY]):
            sample = dataset._packed(dataset.data[index])
        else:
            sample = None if self._kind is Dataset else Fresh(stock.persistent_item(dataset, index))
        if sample is None:
            return dataset.data[index], 0
        return sample.sample if type(sample) is Fresh else borrow(sample, backends), self.start

    def only_looks_up(self) -> bool:
        """Whether `item` runs none of the user's code."""
        dataset, is_listed = self.dataset, type(self.dataset.data) in (list, tuple)
        if not self._is_in_memory:
            return is_listed and self._kind is Dataset
        is_whole = dataset.cache_num >= len(dataset)
        loads = dataset.runtime_cache or (self._kind is CacheDatasetHooks and dataset._accelerator() and not is_whole)
        return (is_listed or is_whole) and not loads and not dataset.hash_as_key

    def prepare(self) -> None:
        """Do now, in the main process, what each worker process would do in each epoch, such as indexing labels."""
        for step in () if self.fallback_reason else flattened(plan_steps(self.dataset.transform.transforms)):
            if step.rule:
                array_form(step.transform)  # its first `isinstance` of each type visits all of MONAI's transforms
        if self.fallback_reason or not self._is_in_memory or type(held := held_samples(self.dataset)) is not list:
            return
        transforms = self.dataset.transform.transforms[self.start :]
        crop: Any = next((transform for transform in transforms if type(transform) not in _REORIENTATIONS), None)
        for sample in samples_in(borrow(held, Backends())) if type(crop) in LABEL_CROPS else ():
            with suppress(Exception):  # the sample's own turn raises it, or runs the crop as written
                label = sample.image(crop.label_key)
                if label and label.cached and label.cached.lookups is not None:
                    candidate_centers(crop, sample, label.spatial_shape)

    def explain(self) -> Explanation:
        dataset, compose = self.dataset, getattr(self.dataset, "transform", None)
        if not isinstance(compose, Compose):
            return Explanation()
        # Whoever calls them, fastcore's data sets fuse what they run, and so does fastcore's Compose.
        filling: str | None = "MONAI's data set fills its cache"
        reading = self.fallback_reason
        own = next((kind for kind in (CacheDatasetHooks, PersistentDatasetHooks) if isinstance(dataset, kind)), None)
        if own:
            filling = _KINDS[own].reason or fallback_reason(dataset)
            reading = reading and filling if stock.reads_like(dataset, own, stock.TRANSFORMING) else reading
        elif getattr(compose, "_stock_class", None) is Compose:
            filling = unsupported_compose_options(compose, compose.lazy) or missing_backend()
            reading = reading and filling
        steps, fallbacks, count = plan_steps(compose.transforms), fallbacks_of(compose), _cached_count(dataset)
        cached = explain_steps(steps[:count], fallbacks, filling, cached=True)
        return Explanation(cached + explain_steps(steps[count:], fallbacks, reading))


def _cached_count(dataset: Any, always: bool = False) -> int:
    """How many of the first transforms have their result kept, for at least one item."""
    is_in_memory = isinstance(dataset, CacheDataset) and dataset.cache_num > 0
    if not (always or is_in_memory or (isinstance(dataset, PersistentDataset) and dataset.cache_dir is not None)):
        return 0
    start = stock.first_random(dataset.transform)
    return len(dataset.transform.transforms) if start is None else start
