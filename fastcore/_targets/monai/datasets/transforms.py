"""Runs a data set's transforms around its cache: the deterministic ones to fill it, and the rest on what it holds."""

from __future__ import annotations

from typing import Any

import torch
from monai import transforms as T

from fastcore._compat.dataset_reading import first_random
from fastcore._compat.transforms import Compose, stock_class
from fastcore._lazy.backends import Backends, missing_backend
from fastcore._targets.monai.datasets.storage import Fresh, unpack
from fastcore._targets.monai.fusing.calls import call_fused
from fastcore._targets.monai.fusing.pipeline import Pipeline
from fastcore._targets.monai.fusing.planning import fusing_if, plan_steps, unsupported_outermost
from fastcore._targets.monai.sample import borrow, materialize

_CROPS = (T.RandSpatialCropd, T.RandSpatialCropSamplesd, T.RandCropByPosNegLabeld, T.RandCropByLabelClassesd)


def fallback_reason(dataset: Any, device: torch.device | None = None) -> str | None:
    """Why none of a data set's transforms is fused, if that is so. `device` is where its samples lie."""
    if not getattr(dataset, "fuse", True):
        return "fuse=False"
    return unsupported_outermost(dataset.transform) or missing_backend(device)


def run_transforms(dataset: Any, item: Any, device: torch.device | None = None, **options: Any) -> Any:
    """`dataset.transform(item, **options)`, fused unless there is a `fallback_reason`."""
    if not fallback_reason(dataset, device):
        return call_fused(dataset.transform, item, **options)
    with fusing_if(dataset.fuse):  # for a Compose of fastcore's, which would fuse by itself
        return dataset.transform(item, **options)


def run_cached_transforms(dataset: Any, item: Any) -> Any:
    """What a cache keeps of an item."""
    return run_transforms(dataset, item, end=first_random(dataset.transform), threading=True)


def run_random_transforms(dataset: Any, sample: Any, device: torch.device | None = None) -> Any:
    """The sample for a packed one."""
    compose, start = dataset.transform, first_random(dataset.transform)
    if start is None:
        return unpack(sample)
    if isinstance(sample, Fresh):
        return run_transforms(dataset, sample.sample, device, start=start)
    if not fallback_reason(dataset, device):
        return call_fused(compose, sample, start, is_borrowed=True)
    is_plain = stock_class(compose) is Compose and compose.lazy is False and compose.map_items == 1
    if not (is_plain and type(compose.transforms[start]) in _CROPS):
        return run_transforms(dataset, unpack(sample), device, start=start)
    # A crop is exact in plain torch too, and spares widening the rest of the volume.
    pipeline = Pipeline({})
    pipeline.backends = _ReferenceBackends()
    cropped = pipeline.run(plan_steps(compose.transforms[start : start + 1]), borrow(sample, pipeline.backends))
    return run_transforms(dataset, materialize(cropped), device, start=start + 1)


class _ReferenceBackends(Backends):
    def __missing__(self, device: torch.device) -> str:
        return "reference"
