"""Makes a loader's batches through the lazy engine."""

from __future__ import annotations

import bisect
from collections.abc import Callable, Sequence
from typing import Any

from fastcore._compat.datasets import ConcatDataset, Subset
from fastcore._compat.transforms import Compose
from fastcore._lazy.explain import Explanation
from fastcore._targets.monai.datasets.readers import Reader
from fastcore._targets.monai.fusing.calls import fallbacks_of, plan_call
from fastcore._targets.monai.fusing.collate import Batch
from fastcore._targets.monai.fusing.pipeline import Fallbacks, Job, Pipeline
from fastcore._targets.monai.fusing.planning import PlannedStep, fusing_if
from fastcore._targets.upstream import Upstream
from fastcore._tree import unchanged

_NESTING = Upstream(Subset, ConcatDataset)


def sources(dataset: Any) -> list[Any]:
    """The data sets under any Subset and ConcatDataset."""
    if type(dataset) is ConcatDataset:
        return [source for part in dataset.datasets for source in sources(part)]
    return sources(dataset.dataset) if type(dataset) is Subset else [dataset]


class Fuser:
    """Reads a data set as torch's loader would. Make one for each batch, since the transforms may change."""

    def __init__(self, dataset: Any, enabled: bool) -> None:
        self.dataset, self.enabled = dataset, enabled
        self._readers: dict[int, Reader] = {}

    def reader(self, source: Any) -> Reader:
        if id(source) not in self._readers:
            reader = self._readers[id(source)] = Reader(source)
            if source is not self.dataset and _NESTING.reason:
                reader.fallback_reason = _NESTING.reason
        return self._readers[id(source)]

    def batch(self, indices: Sequence[Any], collate_fn: Callable[[Any], Any], pipeline: Pipeline | None = None) -> Any:
        with fusing_if(self.enabled):
            if places := self._places(indices):
                return _read(places, collate_fn, pipeline or Pipeline({}))
            read_many = getattr(self.dataset, "__getitems__", None)
            return collate_fn(read_many(indices) if read_many else [self.dataset[index] for index in indices])

    def sample(self, index: Any) -> Any:
        with fusing_if(self.enabled):
            places = self._places([index])
            return _read(places, unchanged, Pipeline({}))[0] if places else self.dataset[index]

    def prepare(self) -> None:
        """Index each cached label now, or each worker process would do so again in each epoch."""
        for source in sources(self.dataset) if self.enabled else ():
            self.reader(source).prepare()

    def explain(self) -> Explanation:
        with fusing_if(self.enabled):
            return Explanation(step for source in sources(self.dataset) for step in self.reader(source).explain())

    def fallbacks(self) -> list[Fallbacks]:
        """For each data set that has a Compose, the dict in which that notes why samples did not fit its rules."""
        composes = (getattr(source, "transform", None) for source in sources(self.dataset))
        return [fallbacks_of(compose) for compose in composes if isinstance(compose, Compose)]

    def add_fallbacks(self, found: list[Fallbacks]) -> None:
        """Take in the `fallbacks` of a worker's copy of the data set."""
        for own, workers in zip(self.fallbacks(), found, strict=False):
            own.update(workers)

    def _places(self, indices: Sequence[Any]) -> list[tuple[Reader, Any]]:
        """The reader that each index leads to, and the index for that one. Empty if none of them can fuse."""
        if not self.enabled or not isinstance(indices, (list, tuple)) or not all(map(_is_one_index, indices)):
            return []
        places = [(self.reader(source), index) for source, index in (_locate(self.dataset, i) for i in indices)]
        return [] if all(reader.fallback_reason for reader, _ in places) else places


def _read(places: list[tuple[Reader, Any]], collate_fn: Callable[[Any], Any], pipeline: Pipeline) -> Any:
    """Items are computed together, except that the user's code runs only once the earlier ones are in the batch."""
    batch = Batch(len(places), collate_fn, pipeline.reporter)
    written: list[Any] = []
    waiting: list[Job] = []
    plans: dict[tuple[Reader, int], list[PlannedStep]] = {}  # valid until the user's code runs

    def write(results: Any) -> list[Any]:
        return batch.write(list(results), len(written))

    def prepare_for_user_code() -> None:
        written.extend(pipeline.fuse(waiting, write) if waiting else ())
        waiting.clear()
        plans.clear()

    for reader, index in places:
        if reader.fallback_reason or not reader.only_looks_up():
            prepare_for_user_code()
        if reader.fallback_reason:
            written.append(reader.dataset[index])
            continue
        (data, start), compose = reader.item(index, pipeline.backends), reader.dataset.transform
        if (reader, start) not in plans:
            plans[reader, start] = plan_call(compose, start, reporter=pipeline.reporter)
        job = Job(plans[reader, start], data, fallbacks_of(compose))
        if any(step.runs_user_code for step in job.steps):
            prepare_for_user_code()
            pipeline.fallbacks = job.fallbacks
            written += pipeline.run(job.steps, data, lambda result: write([result]))
        else:
            waiting.append(job)
    result = pipeline.fuse([*(Job((), item, {}) for item in written), *waiting], batch.finish)
    return result if batch.collates else collate_fn(result)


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
