"""Runs a data set's transforms around its cache: the deterministic ones to fill it, and the rest on what it holds."""

from __future__ import annotations

from typing import Any

import torch
from monai import transforms as T

from fastcore._compat.dataset_reading import first_random
from fastcore._compat.transforms import Compose, stock_class
from fastcore._lazy.backends import Backends, missing_backend
from fastcore._targets.monai.fusing.calls import call_fused
from fastcore._targets.monai.fusing.pipeline import Pipeline
from fastcore._targets.monai.fusing.planning import fusing_if, plan_steps, unsupported_outermost
from fastcore._targets.monai.sample import borrow, materialize
from fastcore.data._storage import Fresh, unpack

_CROPS = (T.RandSpatialCropd, T.RandSpatialCropSamplesd, T.RandCropByPosNegLabeld, T.RandCropByLabelClassesd)


def fallback_reason(dataset: Any, device: torch.device | None = None) -> str | None:
    """Why none of a data set's transforms is fused, if that is so. `device` is where its samples lie."""
    if not getattr(dataset, "fuse", True):
        return "fuse=False"
    return unsupported_outermost(dataset.transform) or missing_backend(device)


def run_cached_transforms(dataset: Any, item: Any) -> Any:
    """What a cache keeps of an item."""
    return _call(dataset, None, item, end=first_random(dataset.transform), threading=True)


def run_all_transforms(dataset: Any, item: Any) -> Any:
    """The sample for an item that is not cached."""
    return _call(dataset, None, item)


def run_random_transforms(dataset: Any, sample: Any, device: torch.device | None = None) -> Any:
    """The sample for a packed one."""
    compose, start = dataset.transform, first_random(dataset.transform)
    if start is None:
        return unpack(sample)
    if isinstance(sample, Fresh):
        return _call(dataset, device, sample.sample, start=start)
    if not fallback_reason(dataset, device):
        return call_fused(compose, sample, start, is_borrowed=True)
    is_plain = stock_class(compose) is Compose and compose.lazy is False and compose.map_items == 1
    if not (is_plain and type(compose.transforms[start]) in _CROPS):
        return _call(dataset, device, unpack(sample), start=start)
    # A crop is exact in plain torch too, and spares widening the rest of the volume.
    pipeline = Pipeline({})
    pipeline.backends = _ReferenceBackends()
    cropped = pipeline.run(plan_steps(compose.transforms[start : start + 1]), borrow(sample, pipeline.backends))
    return _call(dataset, device, materialize(cropped), start=start + 1)


class _ReferenceBackends(Backends):
    def __missing__(self, device: torch.device) -> str:
        return "reference"


def _call(dataset: Any, device: torch.device | None, item: Any, **options: Any) -> Any:
    if not fallback_reason(dataset, device):
        return call_fused(dataset.transform, item, **options)
    with fusing_if(dataset.fuse):  # for a Compose of fastcore's, which would fuse by itself
        return dataset.transform(item, **options)
