"""Lossless compact storage of a sample's arrays."""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from monai.data import MetaTensor
from torch import Tensor

from fastcore._compat.storage import write_count
from fastcore._lazy.compact import CompactArray, once_per_object, private_copy
from fastcore._ops.narrow import narrowest
from fastcore._tree import as_plain_tensor, map_leaves

_NUMPY = {np.dtype(name) for name in "? u1 i1 u2 i2 u4 i4 u8 i8 f2 f4 f8".split()}  # noqa: SIM905
SMALLEST = 1024  # elements; below this the bookkeeping outweighs the saving


class Stored(CompactArray):
    """One array of a cached sample, in the narrowest dtype that loses nothing.

    Where MONAI's cache would share the caller's array, this follows it: see `refresh`.
    """

    followed: Any = None  # that array
    _seen: tuple[int | None, int] | None = None  # its count of writes and its address, when `values` was made

    def __init__(self, values: Tensor, dtype: torch.dtype, device: torch.device, kind: type, attributes: Any) -> None:
        super().__init__(values, dtype, device, kind, attributes)
        self.lookups = {}

    @classmethod
    def of(cls, value: Any, is_callers: bool = False) -> Stored | None:
        """None for anything but an ordinary array or tensor. `is_callers` says that it may be updated in place."""
        if type(value) in (Tensor, MetaTensor):
            tensor = as_plain_tensor(value)
            if tensor.requires_grad or tensor.layout != torch.strided or tensor.is_quantized:
                return None
            attributes = vars(value) if is_callers else dict(vars(value))
        elif type(value) is np.ndarray and value.dtype in _NUMPY and value.size >= SMALLEST:
            flags = value.flags
            is_dense = flags.c_contiguous or flags.f_contiguous
            is_shareable = flags.writeable and flags.aligned and is_dense and min(value.strides) >= 0
            if is_callers and not is_shareable:
                return None
            tensor, attributes = torch.from_numpy(value if is_shareable else value.copy()), {}
        else:
            return None
        stored = cls(tensor if is_callers else _narrowest(tensor), tensor.dtype, tensor.device, type(value), attributes)
        if is_callers:
            stored.followed, stored.lookups = value, None
            stored.refresh()
        return stored

    def refresh(self) -> bool:
        """Catch up with the caller's array, and return whether it had changed.

        A tensor whose writes torch counts is narrowed again after each. Any other array is read where it lies, and no
        index of its voxels is kept.
        """
        if self.followed is None or self.kind is np.ndarray:
            return False
        tensor = as_plain_tensor(self.followed)
        count = write_count(tensor)
        if (count, tensor.data_ptr()) == self._seen:
            return False
        self.values, self.lookups = (tensor, None) if count is None else (_narrowest(tensor), {})
        self.dtype, self._seen = tensor.dtype, (count, tensor.data_ptr())
        return True

    def __deepcopy__(self, memo: dict[int, Any]) -> Stored | None:
        return self if self.followed is None else Stored.of(copy.deepcopy(self.followed, memo), True)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return super().__reduce_ex__(protocol) if self.followed is None else (Stored.of, (self.followed, True))


class Fresh:
    """In place of a packed sample: one that was just made and is not kept, so that it needs no copy."""

    def __init__(self, sample: Any) -> None:
        self.sample = sample


def pack(sample: Any, is_callers: Callable[[Any], bool] = lambda array: False) -> Any:
    """`sample` with a `Stored` in place of each array. An array under two keys stays one array."""
    return map_leaves(once_per_object(lambda value: Stored.of(value, is_callers(value)) or value), sample)


def unpack(sample: Any) -> Any:
    """The original sample, sharing nothing with `sample`."""
    return sample.sample if isinstance(sample, Fresh) else private_copy(sample)


def _narrowest(tensor: Tensor) -> Tensor:
    return tensor if tensor.numel() < SMALLEST else narrowest(tensor)
