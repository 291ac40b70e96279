"""MONAI's `list_data_collate` for samples with lazy images, which are written straight into their batch tensor."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from monai.data import MetaTensor, get_track_meta, list_data_collate
from monai.utils import TraceKeys
from torch import Tensor
from torch.utils.data import default_collate, get_worker_info

from fastcore._compat import releases
from fastcore._compat.meta_tensor import APPLIED_OPERATIONS, IS_BATCH, META, PENDING_OPERATIONS, SPATIAL_NDIM
from fastcore._compat.storage import empty_in_shared_memory
from fastcore._lazy import executor
from fastcore._lazy.image import LazyImage
from fastcore._lazy.stages import Pass
from fastcore._targets.monai.metadata import AFFINE, Metadata, combined_matrix, updated_pixdim
from fastcore._targets.monai.sample import ARRAY, Sample, materialize, materialize_keys, samples_in
from fastcore._targets.target import Reporter
from fastcore._targets.upstream import Upstream
from fastcore._tree import wrap_as_subclass

_COLLATION = Upstream(list_data_collate, default_collate)
_MAX_HELD = 256 << 20  # bytes of sources and stored passes, beyond which the items so far are written at once


class Batch:
    """Takes what a pipeline returns for each of a batch's items. Plain dicts and arrays go to MONAI's own code."""

    def __init__(self, length: int, collate_fn: Any, reporter: Reporter) -> None:
        self._length, self.collates = length, collate_fn is list_data_collate
        self._is_patch = reporter.is_patch
        self._tensors: dict[Any, Tensor] = {}  # under each key that has been written early
        if self.collates and _COLLATION.reason:
            reporter.note(f"samples are not written straight into the batch, as {_COLLATION.reason}")
            self.collates = False

    def write(self, items: list[Any], first: int) -> list[Any]:
        """Compute some items now, from number `first` on, so that the user's code can no longer change them."""
        self._write_images(items, first)
        for image in _lazy_images(items):
            image.metadata = Metadata(image.metadata.kind, image.metadata.final_attributes(), False)
        return items

    def finish(self, results: Iterator[Any]) -> Any:
        """The batch that `list_data_collate` makes of all the items or, unless `collates`, the items themselves."""
        items: list[Any] = []
        first = held = 0
        for item in results:
            items.append(item)
            if (held := held + _held_bytes(item)) > _MAX_HELD and len(items) < self._length:
                self._write_images(items[first:], first)
                first, held = len(items), 0
        return self._collate(items) if self.collates else materialize(items)

    def _write_images(self, items: list[Any], first: int) -> None:
        """Write images to their places in the batch, supposing that all its items are like these."""
        samples = _like_samples(items) if self.collates and _are_equally_long(items) else []
        for key in samples[0].values if samples else ():
            if images := _like_images(samples, key):
                per_item = len(samples) // len(items)
                out = self._tensors[key] = self._tensor(key, self._length * per_item, images[0])
                # MONAI too reads a view only when it collates.
                pairs = zip(images, out[first * per_item :][: len(images)], strict=True)
                executor.write_to([(image, place) for image, place in pairs if not executor.is_view(image)])
        for sample in samples_in(items):
            views = {key for key, v in sample.values.items() if type(v) is LazyImage and executor.is_view(v)}
            materialize_keys([sample], sample.values.keys() - views)

    def _collate(self, items: list[Any]) -> Any:
        if self._tensors and not _are_equally_long(items):
            self._tensors.clear()  # the images that lie there are in the wrong places
        samples = _like_samples(items)
        keys = list(samples[0].values) if samples else []
        batch = {key: self._stack(key, images) for key in keys if (images := _like_images(samples, key))}
        if not batch:
            return list_data_collate(materialize(items))
        if ARRAY in batch:
            return batch[ARRAY]
        if rest := [key for key in keys if key not in batch]:
            materialize_keys(samples, rest)
            batch |= list_data_collate([{key: sample.values[key] for key in rest} for sample in samples])
        return {key: batch[key] for key in keys}

    def _stack(self, key: Any, images: list[LazyImage]) -> Tensor:
        out = self._tensor(key, len(images), images[0])
        if out is self._tensors.get(key):
            pairs = zip(images, out, strict=True)
            executor.write_to([(image, place) for image, place in pairs if not executor.lies_in(image, place)])
        else:
            executor.write_batch(images, out)
        if not images[0].metadata.is_tracked:
            return out
        return wrap_as_subclass(out, MetaTensor, _batch_attributes([image.metadata for image in images]))

    def _tensor(self, key: Any, count: int, like: LazyImage) -> Tensor:
        """Room for a key's images: the one that some have been written to, if it fits."""
        form, out = ((count, *like.shape), like.dtype, like.device), self._tensors.get(key)
        if out is not None and (out.shape, out.dtype, out.device) == form:
            return out
        # Under the patch, a label is narrowed as it is sent, and only that copy is shared.
        is_narrowed = self._is_patch and like.metadata.is_tracked and like.narrow_dtype == torch.uint8 != like.dtype
        is_shared = like.device.type == "cpu" and get_worker_info() and not is_narrowed
        return empty_in_shared_memory(*form[:2]) if is_shared else executor.allocate(*form)


def _like_samples(items: list[Any]) -> list[Sample]:
    """The items' samples in order, or none unless all are lazy and have the same keys."""
    samples = [sample for item in items for sample in item] if all(type(item) is list for item in items) else items
    return samples if all(type(s) is Sample and s.values.keys() == samples[0].values.keys() for s in samples) else []


def _like_images(samples: list[Sample], key: Any) -> list[LazyImage]:
    """The values under one key, or none unless they are images that are all alike."""
    images = [image for sample in samples if (image := sample.image(key))] if samples[0].image(key) else []
    kinds = {(image.shape, image.dtype, image.metadata.kind, image.device) for image in images}
    if len(images) != len(samples) or len(kinds) != 1:
        return []
    # While metadata is not tracked, MONAI stacks MetaTensors into a plain tensor, and sets attributes on that.
    return images if get_track_meta() or not images[0].metadata.is_tracked else []


def _are_equally_long(items: list[Any]) -> bool:
    return len({len(samples_in(item)) for item in items}) == 1


def _lazy_images(data: Any) -> list[LazyImage]:
    return [value for sample in samples_in(data) for value in sample.values.values() if type(value) is LazyImage]


def _held_bytes(item: Any) -> int:
    """The memory that an item's images may hold until they are written."""
    sizes = {}
    for source in (image.source for image in _lazy_images(item)):
        while isinstance(source, Pass):
            sizes[id(source)], source = math.prod(source.shape) * source.dtype.itemsize, source.source
        sizes[id(source)] = source.nbytes
    return sum(sizes.values())


def _batch_attributes(each: list[Metadata]) -> dict[str, Any]:
    metas = [metadata.attributes[META] | metadata.updates for metadata in each]
    moved = [index for index, metadata in enumerate(each) if metadata.index_maps]
    for index in moved:
        affine = each[index].first_affine().numpy()
        affine = affine @ combined_matrix(each[index].index_maps, len(affine))
        meta = metas[index]
        meta[AFFINE] = affine if len(moved) == len(each) else torch.from_numpy(affine)
        if "pixdim" in meta and releases.UPDATES_PIXDIM:
            meta["pixdim"] = updated_pixdim(meta["pixdim"], affine)
    attributes = each[0].attributes | {
        META: collate_metas(metas),
        APPLIED_OPERATIONS: [metadata.applied_operations() or TraceKeys.NONE for metadata in each],
        PENDING_OPERATIONS: [],
        IS_BATCH: True,
    }
    if SPATIAL_NDIM in attributes:
        attributes[SPATIAL_NDIM] = min(metadata.attributes.get(SPATIAL_NDIM, 3) for metadata in each)
    return attributes


def collate_metas(metas: Sequence[dict[Any, Any]]) -> dict[Any, Any]:
    """The entries that all the images have, each collated."""
    common = set(metas[0]).intersection(*metas)
    return {key: _collate_entry([meta[key] for meta in metas]) for key in metas[0] if key in common}


def _collate_entry(values: Sequence[Any]) -> Any:
    """As `default_collate`, which would make a tensor of each of a NIfTI header's forty small arrays."""
    first = values[0]
    kind = type(first)
    if kind is int or (kind is np.ndarray and first.dtype.kind in "biuf" and first.dtype.isnative):
        try:
            stacked = np.array(values)
        except ValueError:  # of different shapes
            return default_collate(list(values))
        if stacked.dtype == (np.int64 if kind is int else first.dtype):
            return torch.from_numpy(stacked)
    if kind is Tensor and first.layout == torch.strided and all(type(value) is Tensor for value in values):
        return torch.stack(list(values))  # in a worker, `default_collate` would open shared memory for it
    if kind in (tuple, list) and all(type(value) is kind and len(value) == len(first) for value in values):
        return [_collate_entry(column) for column in zip(*values, strict=True)]
    return values if isinstance(first, str) else default_collate(list(values))
