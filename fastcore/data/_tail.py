"""Runs the random transforms on a packed sample. If they start with a crop, only the crop is copied and widened."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from monai import transforms
from monai.data import MetaTensor

from fastcore._tree import as_plain_tensor, wrap_as_subclass
from fastcore.data._storage import UNSIGNED, Stored, unpack

# These never write to their input, and pick the same place in a label of any dtype. A subclass might do neither.
_CROPS = (
    transforms.RandSpatialCropd,
    transforms.RandSpatialCropSamplesd,
    transforms.RandCropByPosNegLabeld,
    transforms.RandCropByLabelClassesd,
)


def first_random(compose: transforms.Compose) -> int | None:
    """Where the cached transforms end, by MONAI's rule."""
    return compose.get_index_of_first(
        lambda t: isinstance(t, transforms.RandomizableTrait) or not isinstance(t, transforms.Transform)
    )


def run_tail(compose: transforms.Compose, sample: Any) -> Any:
    start = first_random(compose)
    if start is None:
        return unpack(sample)
    cropped = _crop_in_place(compose, start, sample)
    return compose(unpack(sample), start=start) if cropped is None else compose(cropped, start=start + 1)


def _crop_in_place(compose: transforms.Compose, index: int, sample: Any) -> Any:
    """What the transform at `index` makes of a packed sample, or None if it is no crop that is known to be safe."""
    crop: Any = compose.transforms[index]
    eager = type(compose) is transforms.Compose and compose.lazy is False and not compose.unpack_items
    if type(crop) not in _CROPS or type(sample) is not dict or not eager:
        return None
    # Comparing a narrow array with a number that its dtype cannot hold could wrap around.
    if not (
        0 <= getattr(crop.cropper, "image_threshold", 0) <= 127
        and (getattr(crop.cropper, "num_classes", 0) or 0) <= 127
    ):
        return None
    lent = {key: sample[key] for key in crop.keys if isinstance(sample.get(key), Stored)}
    if any(stored.values.device != stored.device or stored.dtype in UNSIGNED for stored in lent.values()):
        return None
    # The crop looks up one element of these, and drops them.
    index_keys = {getattr(crop, name, None) for name in ("fg_indices_key", "bg_indices_key", "indices_key")} - {None}
    given = unpack({key: value for key, value in sample.items() if key not in lent and key not in index_keys})
    # On uint8, torch.any gives uint8, which MONAI inverts bit by bit and so finds background everywhere.
    signed = {crop.label_key} - {crop.image_key} if type(crop) is transforms.RandCropByPosNegLabeld else set()
    for key, stored in lent.items():
        narrowed = stored.values.dtype == torch.uint8 != stored.dtype
        given[key] = stored.dress(stored.values.view(torch.int8) if narrowed and key in signed else stored.values)
    given |= {key: _indices(sample[key]) for key in index_keys & sample.keys()}

    cropped = compose({key: given[key] for key in sample}, start=index, end=index + 1)
    for piece in cropped if isinstance(cropped, list) else [cropped]:
        for key, stored in lent.items():
            view = piece[key]
            own = stored.widen(as_plain_tensor(torch.as_tensor(view)).view(stored.values.dtype))
            piece[key] = wrap_as_subclass(own, MetaTensor, vars(view)) if isinstance(view, MetaTensor) else own
            if isinstance(view, np.ndarray):
                piece[key] = own.numpy()
        for key in index_keys & piece.keys():
            piece[key] = unpack(sample[key])
    return cropped


def _indices(value: Any) -> Any:
    if isinstance(value, list):
        return [_indices(item) for item in value]
    # Arithmetic on anything narrower than int32 could overflow.
    wide_enough = isinstance(value, Stored) and value.values.itemsize >= 4 and value.values.device == value.device
    return value.dress(value.values) if wide_enough else unpack(value)
