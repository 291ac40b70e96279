"""Makes a loader's batches through the lazy engine."""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from monai.data import list_data_collate

from fastcore._compat.datasets import ConcatDataset, Subset
from fastcore._compat.transforms import Compose
from fastcore._lazy.explain import Explanation
from fastcore._targets.monai.fusing.calls import fallbacks_of
from fastcore._targets.monai.fusing.collate import collate
from fastcore._targets.monai.fusing.planning import FUSING
from fastcore._targets.monai.sample import materialize
from fastcore.data._loading.readers import reader_for


def sources(dataset: Any) -> list[Any]:
    """The data sets under any Subset and ConcatDataset."""
    if type(dataset) is ConcatDataset:
        return [source for part in dataset.datasets for source in sources(part)]
    return sources(dataset.dataset) if type(dataset) is Subset else [dataset]


class Fuser:
    """Reads a data set as torch's loader would. It looks at the transforms anew for each batch, as they may change."""

    def __init__(self, dataset: Any, enabled: bool) -> None:
        self.dataset, self.enabled = dataset, enabled

    def batch(self, indices: Sequence[Any], collate_fn: Callable[[Any], Any]) -> Any:
        with self._switched():
            items = self._items(indices)
            if items is None:
                read_many = getattr(self.dataset, "__getitems__", None)
                return collate_fn(read_many(indices) if read_many else [self.dataset[index] for index in indices])
            return collate(items) if collate_fn is list_data_collate else collate_fn(materialize(items))

    def sample(self, index: Any) -> Any:
        with self._switched():
            items = self._items([index])
            return self.dataset[index] if items is None else materialize(items[0])

    def prepare(self) -> None:
        """Index each cached label now, or each worker process would do so again in each epoch."""
        for source in sources(self.dataset) if self.enabled else ():
            reader_for(source).prepare()

    def explain(self) -> Explanation:
        with self._switched():
            return Explanation(step for source in sources(self.dataset) for step in reader_for(source).explain())

    def fallbacks(self) -> list[dict[Any, str]]:
        """For each data set that has a Compose, the dict in which that notes why samples did not fit its rules."""
        composes = (getattr(source, "transform", None) for source in sources(self.dataset))
        return [fallbacks_of(compose) for compose in composes if isinstance(compose, Compose)]

    def add_fallbacks(self, found: list[dict[Any, str]]) -> None:
        """Take in the `fallbacks` of a worker's copy of the data set."""
        for own, workers in zip(self.fallbacks(), found, strict=False):
            own.update(workers)

    @contextmanager
    def _switched(self) -> Iterator[None]:
        token = FUSING.set(self.enabled and FUSING.get())
        try:
            yield
        finally:
            FUSING.reset(token)

    def _items(self, indices: Sequence[Any]) -> list[Any] | None:
        """What the engine makes of each index, or None if no data set that they lead to can be fused."""
        if not self.enabled or not isinstance(indices, (list, tuple)) or not all(map(_is_one_index, indices)):
            return None
        places = [_locate(self.dataset, index) for index in indices]
        readers = {key: reader_for(source) for key, source in {id(source): source for source, _ in places}.items()}
        if all(reader.fallback_reason for reader in readers.values()):
            return None
        items: list[Any] = []
        for key, run in itertools.groupby(places, lambda place: id(place[0])):
            items += readers[key].read([index for _, index in run])
        return items


def _is_one_index(index: Any) -> bool:
    return hasattr(index, "__index__") and not getattr(index, "ndim", 0)


def _locate(dataset: Any, index: Any) -> tuple[Any, Any]:
    """The data set under any Subset and ConcatDataset that an index leads to, and the index in that one."""
    while type(dataset) is Subset or (type(dataset) is ConcatDataset and 0 <= index < len(dataset)):
        if isinstance(dataset, Subset):
            dataset, index = dataset.dataset, dataset.indices[index]
        else:
            part = bisect.bisect_right(dataset.cumulative_sizes, index)
            dataset, index = dataset.datasets[part], index - [0, *dataset.cumulative_sizes][part]
    return dataset, index
