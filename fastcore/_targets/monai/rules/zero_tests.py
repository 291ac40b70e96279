"""Finds warps whose rounding errors a later transform would magnify.

Where a linear warp samples at a voxel's own place, as along the axis of a rotation, MONAI's coordinates are off by a
rounding error. So the background beside a structure becomes tiny, where the fused warp leaves it 0. That matters only
to a transform that asks whether a voxel is 0, and only MONAI's own code gives the same answers to it.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable
from typing import Any

from monai import transforms as T
from monai.utils import ensure_tuple

from fastcore._compat.transforms import Compose
from fastcore._targets.monai.rules.forms import array_form
from fastcore._targets.monai.rules.warp import mode_owner
from fastcore._targets.monai.sample import ARRAY

WARPS: set[type] = {T.RandAffine, T.RandRotate, T.RandGridDistortion, T.Rand2DElastic, T.Rand3DElastic}
WARPS |= {T.RandAffined, T.RandRotated, T.RandGridDistortiond, T.Rand2DElasticd, T.Rand3DElasticd}
WARPS |= {T.Affine, T.Affined, T.Rotate, T.Rotated}

# The transforms that may compare voxels with 0, with the attributes that name the keys in which they do.
_TESTS = {
    (T.CropForeground, T.CropForegroundd): ("source_key",),
    (T.RandCropByPosNegLabeld, T.RandCropByLabelClassesd): ("label_key", "image_key"),
    (T.FgBgToIndicesd, T.ClassesToIndicesd): ("keys", "image_key"),
    (T.MaskIntensityd,): ("mask_key",),
    (T.BoundingRect, T.BoundingRectd): ("keys",),
}


def unsupported_before(warp: Any, later_transforms: Iterable[Any]) -> str | None:
    """Why a warp must run as written, given the transforms that may follow it."""
    modes = zip(warp.keys, warp.mode, strict=True) if hasattr(warp, "keys") else [(ARRAY, mode_owner(warp).mode)]
    return _first_test({key for key, mode in modes if mode != "nearest"}, later_transforms)


def _first_test(keys: set[Any], transforms: Iterable[Any]) -> str | None:
    """`keys` hold the warp's linear results. Their copies join them."""
    for later in transforms if keys else ():
        if isinstance(later, Compose):
            if reason := _first_test(keys, later.transforms):
                return reason
        elif isinstance(later, (T.CopyItemsd, T.ConcatItemsd)) and not keys.isdisjoint(later.keys):
            keys.update(later.names if isinstance(later, T.CopyItemsd) else [later.name])
        elif not keys.isdisjoint(_keys_tested_for_zero(later)):
            return f"{type(later).__name__} tells zeros from its rounding errors; put that before it"
    return None


def _keys_tested_for_zero(transform: Any) -> list[Any]:
    kind: Any = type(transform)
    names, inner = _key_attributes(kind), array_form(transform)
    if getattr(inner, "nonzero", None) or (type(inner) is T.ThresholdIntensity and inner.threshold == 0 != inner.cval):
        names = ("keys",)
    return [key for name in names for key in ensure_tuple(getattr(transform, name, ARRAY))]


@functools.cache
def _key_attributes(kind: type) -> tuple[str, ...]:
    return next((names for kinds, names in _TESTS.items() if issubclass(kind, kinds)), ())
