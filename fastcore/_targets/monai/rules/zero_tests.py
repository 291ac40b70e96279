"""Finds warps whose rounding errors a later transform would magnify.

Where a linear warp samples at a voxel's own place, as along the axis of a rotation, MONAI's coordinates are off by a
rounding error. So the background beside a structure becomes tiny, where the fused warp leaves it 0. That matters only
to a transform that asks whether a voxel is 0, and only MONAI's own code gives the same answers to it.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from monai import transforms as T

from fastcore._compat.transforms import Compose
from fastcore._targets.monai.sample import ARRAY

WARPS: set[type] = {T.RandAffine, T.RandRotate, T.RandGridDistortion, T.Rand2DElastic, T.Rand3DElastic}
WARPS |= {T.RandAffined, T.RandRotated, T.RandGridDistortiond, T.Rand2DElasticd, T.Rand3DElasticd}


def unsupported_before(warp: Any, later_transforms: Iterable[Any]) -> str | None:
    """Why a warp must run as written, given the transforms that may follow it."""
    for later in later_transforms:
        if isinstance(later, Compose):
            if reason := unsupported_before(warp, later.transforms):
                return reason
        elif (keys := _keys_tested_for_zero(later)) and not _linear_keys(warp).isdisjoint(keys):
            return f"{type(later).__name__} tells zeros from its rounding errors"
    return None


def _linear_keys(warp: Any) -> set[Any]:
    if hasattr(warp, "keys"):
        return {key for key, mode in zip(warp.keys, warp.mode, strict=True) if mode != "nearest"}
    sampler = warp.grid_distortion.resampler if isinstance(warp, T.RandGridDistortion) else warp
    return set() if sampler.mode == "nearest" else {ARRAY}


def _keys_tested_for_zero(transform: Any) -> tuple[Any, ...]:
    if isinstance(transform, (T.CropForeground, T.CropForegroundd)):
        return (getattr(transform, "source_key", ARRAY),)
    inner = getattr(transform, "normalizer", None) or getattr(transform, "shifter", transform)
    return getattr(transform, "keys", (ARRAY,)) if getattr(inner, "nonzero", None) is True else ()
