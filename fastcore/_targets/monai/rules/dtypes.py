"""torch's rules for dtypes, and the options that the gather can compute with."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, cast

import numpy as np
import torch
from monai.utils import get_equivalent_dtype

from fastcore._lazy.image import LazyImage
from fastcore._ops.gather.spec import OUTPUTS, Plan, needs_float64
from fastcore._targets.monai.rules.forms import array_form
from fastcore._targets.monai.rules.registry import UnsupportedSample

FULL_FLOATS = (torch.float32, torch.float64)
HALF_FLOATS = (torch.float16, torch.bfloat16)
SMALL_INTEGERS = (torch.uint8, torch.int8, torch.int16)
FLOAT32_INTEGERS = 2**24  # float32 holds every integer up to here

_NUMBERS = (float, int, np.floating, np.integer)


def is_number(value: Any) -> bool:
    return isinstance(value, _NUMBERS) and type(value) is not bool


def plain_options(*names: str) -> Callable[[Any], str | None]:
    """An `unsupported_options`: each must be None or a number, but for a `dtype`, which the gather must write."""

    def reason(transform: Any) -> str | None:
        owner = array_form(transform)
        for name in names:
            if (value := getattr(owner, name)) is None:
                continue
            if name == "dtype" and of(value) not in OUTPUTS:
                return f"its dtype is {value}"
            if name != "dtype" and not is_number(value):
                return f"its {name} is a {type(value).__name__}, and not a number"
        return None

    return reason


@functools.cache
def of(option: Any, default: Any = None) -> Any:
    """A transform's `dtype` option, as torch's. One that torch lacks is returned as it is."""
    try:
        return default if option is None else get_equivalent_dtype(option, torch.Tensor)
    except (TypeError, ValueError):
        return option


def require(dtype: torch.dtype, supported: Sequence[torch.dtype] = FULL_FLOATS) -> None:
    if dtype not in supported:
        raise UnsupportedSample(f"it would compute in {dtype}; cast the image to float32 first")


@functools.lru_cache(256)
def stored_as(value: float, dtype: torch.dtype) -> float:
    """What a voxel of that dtype holds once it is set to `value`."""
    if dtype.is_floating_point:
        fits = not torch.finfo(dtype).max < abs(value) < np.inf
    else:
        low, high = (0, 1) if dtype == torch.bool else (torch.iinfo(dtype).min, torch.iinfo(dtype).max)
        fits = max(low, -FLOAT32_INTEGERS) <= value <= min(high, FLOAT32_INTEGERS)
    if not fits:
        raise UnsupportedSample(f"{value} is out of range for {dtype}")
    return float(torch.tensor(float(value), dtype=torch.float64).to(dtype))


def compute_in(image: LazyImage, dtype: torch.dtype) -> None:
    """Cast the image, so that the instructions that follow round to that dtype."""
    image.cast(dtype)
    # A pass has one precision. With more than the image has, a voxel could fall below the image's rounded minimum.
    if dtype != torch.float64 and needs_float64(cast(Plan, image), None):
        image.close_pass()


def promote(image: LazyImage) -> None:
    """Give the image the dtype of its sum with a Python float."""
    compute_in(image, image.dtype if image.dtype.is_floating_point else torch.get_default_dtype())
