"""MONAI's composing transforms, bound at import, and the private state that its random transforms draw into."""

from __future__ import annotations

from operator import attrgetter
from typing import Any

import monai.apps.detection.transforms.dictionary
import monai.transforms
from monai.transforms.compose import Compose, OneOf, RandomOrder, SomeOf

__all__ = ["Compose", "OneOf", "RandomOrder", "SomeOf"]

TRANSFORMS = (monai.transforms.Transform, monai.transforms.MapLabelValue)  # the second has no base class

# Each stock transform's `__call__`, by which a class that has since been patched can be told.
STOCK_CALLS = {
    kind: kind.__call__
    for module in (monai.transforms, monai.apps.detection.transforms.dictionary)
    for kind in vars(module).values()
    if isinstance(kind, type) and issubclass(kind, TRANSFORMS)
}

drawn_axis = attrgetter("_axis")  # of RandAxisFlip
drawn_quarter_turns = attrgetter("_rand_k")  # of RandRotate90 and RandRotate90d
drawn_size, drawn_slices = attrgetter("_size"), attrgetter("_slices")  # of RandSpatialCrop
drawn_zoom = attrgetter("_zoom")  # of RandZoom: one factor for each spatial axis
drawn_offset, inner_shifter = attrgetter("_offset"), attrgetter("_shifter")  # of RandShiftIntensity
drawn_coefficients = attrgetter("_coeff")  # of RandBiasField
cached_grid = attrgetter("_cached_grid")  # of RandAffine: None, or made for the `spatial_size` that it was built with


def has_fired(transform: Any) -> bool:
    """Whether a transform's last draw came out under its `prob`. It is true for a transform without one."""
    return getattr(transform, "_do_transform", True)


def set_fired(transform: Any, fired: bool) -> None:
    transform._do_transform = fired


def set_drawn_zoom(transform: Any, factors: list[float]) -> None:
    transform._zoom = factors


def stock_class(transform: Any) -> type:
    """The transform's class or, if that is one of fastcore's drop-ins, the MONAI class that it replaces."""
    return vars(type(transform)).get("_stock_class", type(transform))
