"""An array that is held in a narrower dtype, or on another device, than the one in which it is read."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fastcore._ops import buffers
from fastcore._tree import copied, map_leaves, wrap_as_subclass


class CompactArray:
    """The engine never writes to one, so any number of samples can share it."""

    # Where label crops may be centred, kept between samples. None if the values can change unnoticed.
    lookups: dict[Any, Any] | None = None
    is_exposed = False  # whether a transform of the user's could write to it, so that it must be read before they run

    def __init__(
        self, values: Tensor, dtype: torch.dtype, device: torch.device, kind: type, attributes: dict[str, Any]
    ) -> None:
        self.values = values  # in the array's own shape, so that a crop can be read from it directly
        self.dtype, self.device, self.kind = dtype, device, kind  # of what is read: ndarray, Tensor or MetaTensor
        self.attributes = attributes  # a MetaTensor's

    def read(self) -> Any:
        """The array that this stands for, in memory of its own."""
        values = self.values
        if values.device != self.device:
            values = values.to(self.device).to(self.dtype)  # so that the narrow form crosses the bus
        elif values.numel() * self.dtype.itemsize >= buffers.MIN_BYTES and values.is_cpu and values.is_contiguous():
            values = buffers.allocate(values.shape, self.dtype, self.device).copy_(values)
        else:
            values = values.to(self.dtype, copy=True)
        if self.kind is np.ndarray:
            return values.numpy()
        return wrap_as_subclass(values, self.kind, map_leaves(copied, self.attributes))


def private_copy(tree: Any) -> Any:
    """A deep copy in which each compact array has been read. An array under two keys stays one array."""
    return map_leaves(once_per_object(lambda v: v.read() if isinstance(v, CompactArray) else copied(v)), tree)


def once_per_object(function: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """`function`, remembering its result for each object that it is given."""
    results: dict[int, Any] = {}

    def remembered(value: Any) -> Any:
        if id(value) not in results:
            results[id(value)] = function(value)
        return results[id(value)]

    return remembered
