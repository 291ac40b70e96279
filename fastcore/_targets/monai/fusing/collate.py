"""MONAI's `list_data_collate` for samples with lazy images, which are written straight into their batch tensor."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from monai.data import MetaTensor, list_data_collate
from monai.utils import TraceKeys
from torch import Tensor
from torch.utils.data import default_collate, get_worker_info

from fastcore._compat import releases
from fastcore._compat.meta_tensor import APPLIED_OPERATIONS, IS_BATCH, META, PENDING_OPERATIONS, SPATIAL_NDIM
from fastcore._compat.storage import empty_in_shared_memory
from fastcore._lazy import executor
from fastcore._targets.monai.metadata import AFFINE, Metadata, combined_matrix, updated_pixdim
from fastcore._targets.monai.sample import ARRAY, Sample, materialize, materialize_keys
from fastcore._tree import wrap_as_subclass


def collate(items: list[Any]) -> Any:
    """The batch that `list_data_collate` makes of what `Pipeline.run` has returned for each item."""
    samples = [sample for item in items for sample in item] if all(type(item) is list for item in items) else items
    if not samples or not all(type(s) is Sample and s.values.keys() == samples[0].values.keys() for s in samples):
        return list_data_collate(materialize(items))
    keys = list(samples[0].values)
    batch = {key: stacked for key in keys if (stacked := _stack(samples, key)) is not None}
    if ARRAY in keys:
        return batch[ARRAY] if batch else list_data_collate(materialize(items))
    if rest := [key for key in keys if key not in batch]:
        materialize_keys(samples, rest)
        batch |= list_data_collate([{key: sample.values[key] for key in rest} for sample in samples])
    return {key: batch[key] for key in keys}


def _stack(samples: list[Sample], key: Any) -> Tensor | None:
    """The batch tensor for one key, or None unless its values are images that are all alike."""
    if not (first := samples[0].image(key)):
        return None
    images = [image for sample in samples if (image := sample.image(key))]
    if len(images) < len(samples) or len({(i.shape, i.dtype, i.metadata.kind, i.device) for i in images}) > 1:
        return None
    shape = (len(images), *first.shape)
    if first.device.type == "cpu" and get_worker_info():
        out = empty_in_shared_memory(shape, first.dtype)
    else:
        out = executor.allocate(shape, first.dtype, first.device)
    executor.write_batch(images, out)
    if not first.metadata.is_tracked:
        return out
    return wrap_as_subclass(out, MetaTensor, _batch_attributes([image.metadata for image in images]))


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
    common = set(metas[0]).intersection(*metas)
    attributes = each[0].attributes | {
        META: {key: _collate_entry([meta[key] for meta in metas]) for key in metas[0] if key in common},
        APPLIED_OPERATIONS: [metadata.applied_operations() or TraceKeys.NONE for metadata in each],
        PENDING_OPERATIONS: [],
        IS_BATCH: True,
    }
    if SPATIAL_NDIM in attributes:
        attributes[SPATIAL_NDIM] = min(metadata.attributes.get(SPATIAL_NDIM, 3) for metadata in each)
    return attributes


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
    if kind in (tuple, list) and all(type(value) is kind and len(value) == len(first) for value in values):
        return [_collate_entry(column) for column in zip(*values, strict=True)]
    return values if isinstance(first, str) else default_collate(list(values))
