"""Computes how many batches a trainer runs, and how often it validates."""

from __future__ import annotations

import math
from fractions import Fraction
from numbers import Integral, Real
from typing import Any

from torch.utils.data import IterableDataset


class MisconfigurationException(ValueError):
    """A trainer's settings are invalid, or do not suit its data.

    Args:
        args: the message, as for ``ValueError``.
    """


def checked_fraction(name: str, value: Any) -> float:
    if not isinstance(value, Real) or isinstance(value, bool) or not 0 <= float(value) <= 1:
        raise MisconfigurationException(f"{name} must be a fraction from 0 to 1; got {value!r}")
    return value  # type: ignore[return-value]


def is_iterable(loader: Any) -> bool:
    return isinstance(getattr(loader, "dataset", None), IterableDataset) or isinstance(loader, IterableDataset)


def batch_count(loader: Any) -> float:
    return math.inf if is_iterable(loader) or not hasattr(loader, "__len__") else len(loader)


def limit_batches(count: float, fraction: float) -> float:
    """`fraction` of `count` batches, rounded down, and at least 1 if both are positive."""
    if count == 0 or fraction == 0:
        return 0
    if math.isinf(count):
        return count
    # Exact arithmetic, since in floating point 0.29 of 100 is 28.999...
    exact = Fraction(str(fraction)).limit_denominator(10**7)
    return max(1, math.floor(int(count) * exact))


def validation_period(interval: Any, batches: float, is_iterable_data: bool) -> int:
    """The number of training batches between validations."""
    if isinstance(interval, Integral) and not isinstance(interval, bool):
        if interval < 1:
            raise MisconfigurationException(f"an int val_check_interval must be at least 1; got {interval}")
        return int(interval)
    if is_iterable_data:
        raise MisconfigurationException(
            f"val_check_interval is {interval!r}, but the training data is iterable and has no length to take a "
            "fraction of; pass an int, the number of batches between validations"
        )
    return max(1, int(limit_batches(batches, checked_fraction("a val_check_interval that is not an int", interval))))
