"""Lossless compact storage of a sample's arrays."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from monai.data import MetaTensor
from torch import Tensor

from fastcore._ops.narrow import narrowest
from fastcore._tree import as_plain_tensor, copied, map_leaves, wrap_as_subclass

_NUMPY = {np.dtype(name) for name in "? u1 i1 u2 i2 u4 i4 u8 i8 f2 f4 f8".split()}  # noqa: SIM905
_HUGE = 4 << 20  # bytes
UNSIGNED = (torch.uint16, torch.uint32, torch.uint64)  # torch has few ops for these, so MONAI widens them first
SMALLEST = 1024  # elements; below this the bookkeeping outweighs the saving


class Stored:
    """One array, perhaps in a narrower dtype or on another device. Nothing writes to it, so copies share it.

    `values` has the array's own shape, so a crop can be read from it directly.
    """

    __slots__ = ("attributes", "device", "dtype", "kind", "lookups", "values")

    def __init__(self, values: Tensor, dtype: torch.dtype, device: torch.device, kind: type, attributes: Any) -> None:
        self.values = values
        self.dtype, self.device, self.kind = dtype, device, kind  # of what is read
        self.attributes = attributes  # a MetaTensor's metadata
        self.lookups: dict[Any, Any] = {}  # of a label: where fused crops may be centred

    @classmethod
    def of(cls, value: Any) -> Stored | None:
        """None for anything but an ordinary array or tensor."""
        if type(value) in (Tensor, MetaTensor):
            tensor = as_plain_tensor(value)
            if tensor.requires_grad or tensor.layout != torch.strided or tensor.is_quantized:
                return None
            return cls(_narrowest(tensor), tensor.dtype, tensor.device, type(value), dict(vars(value)))
        if type(value) is not np.ndarray or value.dtype not in _NUMPY or value.size < SMALLEST:
            return None
        shareable = (
            value.flags.writeable and (value.flags.c_contiguous or value.flags.f_contiguous) and value.flags.aligned
        )
        tensor = torch.from_numpy(value if shareable and min(value.strides) >= 0 else value.copy())
        return cls(_narrowest(tensor), tensor.dtype, tensor.device, np.ndarray, {})

    def __deepcopy__(self, memo: dict[int, Any]) -> Stored:
        return self

    def read(self) -> Any:
        """The original, in memory of its own."""
        return self.dress(self.widen(self.values))

    def widen(self, values: Tensor) -> Tensor:
        """A copy of the values or of a part of them, in the original dtype and on the original device."""
        if values.device != self.device:
            return values.to(self.device).to(self.dtype)  # so that the narrow form crosses the bus
        size = values.numel() * self.dtype.itemsize
        if size < _HUGE or not values.is_cpu or not values.is_contiguous():
            return values.to(self.dtype, copy=True)
        # NumPy asks for huge pages. Faulting in small ones takes several times as long as the copy.
        return torch.from_numpy(np.empty(size, np.uint8)).view(self.dtype).view(values.shape).copy_(values)

    def dress(self, values: Tensor) -> Any:
        return (
            values.numpy()
            if self.kind is np.ndarray
            else wrap_as_subclass(values, self.kind, map_leaves(copied, self.attributes))
        )


class Fresh:
    """In place of a packed sample: one that was just made and is not kept, so that it needs no copy."""

    def __init__(self, sample: Any) -> None:
        self.sample = sample


def pack(sample: Any) -> Any:
    """`sample` with a `Stored` in place of each array. An array under two keys stays one array."""
    return map_leaves(_once(lambda value: Stored.of(value) or value), sample)


def unpack(sample: Any) -> Any:
    """The original sample, sharing nothing with `sample`."""
    if isinstance(sample, Fresh):
        return sample.sample
    return map_leaves(_once(lambda v: v.read() if isinstance(v, Stored) else copied(v)), sample)


def _once(function: Callable[[Any], Any]) -> Callable[[Any], Any]:
    seen: dict[int, Any] = {}

    def remembered(value: Any) -> Any:
        if id(value) not in seen:
            seen[id(value)] = function(value)
        return seen[id(value)]

    return remembered


def _narrowest(tensor: Tensor) -> Tensor:
    return tensor if tensor.numel() < SMALLEST else narrowest(tensor)
