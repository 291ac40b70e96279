"""Makes a loader's batches from a CacheDataset, with each fused image gathered straight into its batch tensor."""

from __future__ import annotations

import bisect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from monai import transforms as T
from monai.data import MetaTensor, list_data_collate
from monai.utils import TraceKeys
from torch import Tensor
from torch.utils.data import ConcatDataset, Subset, default_collate

from fastcore._ops.gather import gather
from fastcore._tree import copied, map_leaves, wrap_as_subclass
from fastcore.data._augment.pipeline import Pipeline, compose_obstacle, flattened, made, obstacle
from fastcore.data._augment.rules import centres_of
from fastcore.data._augment.sample import Sample
from fastcore.data._augment.view import View
from fastcore.data._budget import HOST
from fastcore.data._cache import CacheDataset
from fastcore.data._storage import unpack
from fastcore.data._tail import first_random


@dataclass(frozen=True)
class Step:
    """One transform of a loader's data set, and how it runs."""

    name: str
    fused: bool
    reason: str
    depth: int = 0  # within nested Compose and OneOf


class Explanation(list[Step]):
    def __str__(self) -> str:
        return "\n".join(
            f"{'  ' * s.depth}{s.name}: {'fused' if s.fused else f'not fused, as {s.reason}'}" for s in self
        )


def sources(dataset: Any) -> list[Any]:
    """The data sets under any Subset and ConcatDataset."""
    if type(dataset) is ConcatDataset:
        return [source for part in dataset.datasets for source in sources(part)]
    return sources(dataset.dataset) if type(dataset) is Subset else [dataset]


class Fuser:
    """It finds what can be fused anew in each epoch, since users change their transforms between epochs."""

    def __init__(self, dataset: Any, enabled: bool, misfits: dict[int, str]) -> None:
        self.dataset, self.pipeline = dataset, Pipeline(misfits)
        self._obstacles = {
            id(source): self._obstacle(source) if enabled else "fuse=False" for source in sources(dataset)
        }
        self.active = not all(self._obstacles.values())

    def _obstacle(self, source: Any) -> str | None:
        if not isinstance(source, CacheDataset):
            return "the data set is not a fastcore CacheDataset"
        if any(
            getattr(type(source), name) is not getattr(CacheDataset, name) for name in ("__getitem__", "_transform")
        ):
            return "the data set's class reads samples in its own way"
        if first_random(source.transform) is None:
            return "every transform is cached"
        if not self.pipeline.backends[source._accelerator() or HOST]:
            return "the backend for the cache's device is not available"
        return compose_obstacle(source.transform, outermost=True)

    def prepare(self) -> None:
        """Finds each cached label's foreground now, or each worker process would do so again in each epoch."""
        for source in sources(self.dataset):
            crop = None if self._obstacles[id(source)] else source.transform.transforms[first_random(source.transform)]
            if type(crop) in (T.RandCropByPosNegLabeld, T.RandCropByLabelClassesd) and type(source._cache) is list:
                for packed in source._cache:
                    try:
                        centres_of(crop, Sample(dict(packed), packed, self.pipeline.backends))
                    except Exception:  # the sample's own turn raises it, or runs the crop as written
                        continue

    def explain(self) -> Explanation:
        steps = Explanation()
        for source in sources(self.dataset):
            compose = getattr(source, "transform", None)
            if not isinstance(compose, T.Compose):
                continue
            start = first_random(compose) if isinstance(source, CacheDataset) else 0
            steps += [Step(_name(t), False, "it is cached") for t in compose.transforms[:start]]
            for transform, depth in flattened(() if start is None else compose.transforms[start:]):
                reason = self._obstacles[id(source)] or obstacle(transform) or self.pipeline.misfits.get(id(transform))
                steps.append(Step(_name(transform), not reason, reason or "it has a rule", depth))
        return steps

    def batch(self, indices: Sequence[Any], collate: Callable[[Any], Any]) -> Any:
        items = [self._item(index) for index in indices]
        samples = [s for item in items for s in item] if all(type(item) is list for item in items) else items
        plain = samples and all(type(s) is Sample and s.values.keys() == samples[0].values.keys() for s in samples)
        if collate is not list_data_collate or not plain:
            return collate(made(items))
        keys = list(samples[0].values)
        batch = {key: stacked for key in keys if (stacked := _stack([s.view(key) for s in samples])) is not None}
        if rest := [key for key in keys if key not in batch]:
            batch |= list_data_collate(
                [{key: values[key] for key in rest} for values in (s.made(rest) for s in samples)]
            )
        return {key: batch[key] for key in keys}

    def sample(self, index: Any) -> Any:
        return made(self._item(index))

    def _item(self, index: Any) -> Any:
        dataset: Any = self.dataset
        if not hasattr(index, "__index__") or getattr(index, "ndim", 0) > 0:  # a slice or a list
            return dataset[index]
        while type(dataset) in (Subset, ConcatDataset):
            if isinstance(dataset, Subset):
                dataset, index = dataset.dataset, dataset.indices[index]
            elif 0 <= index < len(dataset):
                part = bisect.bisect_right(dataset.cumulative_sizes, index)
                dataset, index = dataset.datasets[part], index - ([0, *dataset.cumulative_sizes][part])
            else:
                return dataset[index]
        if self._obstacles[id(dataset)]:
            return dataset[index]
        packed, compose = dataset._sample(int(index)), dataset.transform
        items = packed if type(packed) is list else [packed]
        data = [
            Sample(dict(item), item, self.pipeline.backends) if type(item) is dict else unpack(item) for item in items
        ]
        return self.pipeline.run(compose.transforms[first_random(compose) :], data if items is packed else data[0])


def _name(transform: Any) -> str:
    return getattr(transform, "__name__", type(transform).__name__)


def _collated(values: Sequence[Any]) -> Any:
    """As default_collate, which would make a tensor of each of a NIfTI header's forty small arrays."""
    first = values[0]
    kind = type(first)
    if kind is int or (kind is np.ndarray and first.dtype.kind in "biuf" and first.dtype.isnative):
        try:
            stacked = np.array(values)
        except ValueError:  # of different shapes
            return default_collate(list(values))
        if stacked.dtype == (np.int64 if kind is int else first.dtype):
            return torch.from_numpy(stacked)
    if kind in (tuple, list) and all(type(value) is kind and len(value) == len(first) for value in values):
        return [_collated(column) for column in zip(*values, strict=True)]
    return values if isinstance(first, str) else default_collate(list(values))


def _stack(found: list[View | None]) -> Tensor | None:
    """What MONAI's collation makes of these images, or None if they are not all alike."""
    views = [view for view in found if view]
    if len(views) < len(found) or len({(v.shape, v.dtype, v.kind, v.source.device) for v in views}) > 1:
        return None
    first, shape = views[0], (len(views), *views[0].shape)
    if first.source.is_cpu and torch.utils.data.get_worker_info():
        # As torch's collation does, to spare a copy on the way to the main process.
        memory = torch.UntypedStorage._new_shared(torch.Size(shape).numel() * first.dtype.itemsize)
        out = torch.empty(0, dtype=first.dtype).set_(memory).view(shape)
    else:
        out = first.source.new_empty(shape, dtype=first.dtype)
    gather(first.backend, views, out)
    if first.kind is not MetaTensor:
        return out
    each = [view.metadata() for view in views]
    metas = [attributes["_meta"] for attributes in each]
    shared = set(metas[0]).intersection(*metas)
    meta = {key: _collated([own[key] for own in metas]) for key in metas[0] if key in shared}
    history = [map_leaves(copied, attributes["_applied_operations"]) or TraceKeys.NONE for attributes in each]
    batched = {"_meta": meta, "_applied_operations": history, "_pending_operations": [], "_is_batch": True}
    return wrap_as_subclass(out, MetaTensor, each[0] | batched)
