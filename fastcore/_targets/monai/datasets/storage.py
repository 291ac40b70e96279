"""How a cache holds a sample: its dicts and lists, with a compact array in place of each array."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
import torch
from monai.data import MetaTensor
from torch import Tensor

from fastcore._lazy.compact import CompactArray, once_per_object, private_copy
from fastcore._ops.narrow import narrowest
from fastcore._tree import as_plain_tensor, leaves, map_leaves

_NUMPY = {np.dtype(name) for name in "? u1 i1 u2 i2 u4 i4 u8 i8 f2 f4 f8".split()}  # noqa: SIM905
SMALLEST = 1024  # elements; below this the bookkeeping outweighs the saving


class Stored(CompactArray):
    """An array that only the cache has, in the narrowest dtype that loses nothing."""

    def __init__(self, values: Tensor, dtype: torch.dtype, device: torch.device, kind: type, attributes: Any) -> None:
        super().__init__(values, dtype, device, kind, attributes)
        self.lookups = {}

    @classmethod
    def of(cls, value: Any, is_callers: bool = False) -> Stored | None:
        """None for anything but an ordinary array or tensor. `is_callers` says that it may be updated in place."""
        if type(value) in (Tensor, MetaTensor):
            tensor, attributes = as_plain_tensor(value), dict(vars(value))
            if tensor.requires_grad or tensor.layout != torch.strided or tensor.is_quantized:
                return None
        elif type(value) is np.ndarray and value.dtype in _NUMPY and value.size >= SMALLEST:
            flags = value.flags
            is_dense = flags.c_contiguous or flags.f_contiguous
            is_shareable = flags.writeable and flags.aligned and is_dense and min(value.strides) >= 0
            if is_callers and not is_shareable:
                return None
            tensor, attributes = torch.from_numpy(value if is_shareable else value.copy()), {}
        else:
            return None
        if is_callers:
            return Followed(value)
        values = tensor if tensor.numel() < SMALLEST else narrowest(tensor)
        return cls(values, tensor.dtype, tensor.device, type(value), attributes)

    def move(self, device: torch.device, copy: bool = False) -> None:
        """Hold the values there."""
        self.values = self.values.to(device, copy=copy)


class Followed(Stored):
    """An array that is still the caller's, who can write to it in ways that nothing counts, as through `.data`.

    So it is read where it lies, and nothing that was found in it is kept.
    """

    def __init__(self, array: Any) -> None:
        self.array, self.kind = array, type(array)

    @property
    def values(self) -> Tensor:  # type: ignore[override]
        return torch.from_numpy(self.array) if self.kind is np.ndarray else as_plain_tensor(self.array)

    dtype = property(lambda self: self.values.dtype)
    device = property(lambda self: self.values.device)
    attributes = property(lambda self: getattr(self.array, "__dict__", {}))

    def move(self, device: torch.device, copy: bool = False) -> None:
        """It stays where the caller has it."""


class Fresh(NamedTuple):
    """In place of a packed sample: one that is handed over as it is, with no copy."""

    sample: Any


def unpack(sample: Any) -> Any:
    """The original sample, sharing nothing with `sample`."""
    return sample.sample if type(sample) is Fresh else private_copy(sample)


def restore(sample: Any) -> Any:
    """The sample as MONAI's cache would hold it, which shares the caller's arrays. Itself, if it is not packed."""

    def restored(leaf: Any) -> Any:
        return leaf.array if type(leaf) is Followed else leaf.read() if type(leaf) is Stored else leaf

    return map_leaves(once_per_object(restored), sample) if arrays_of(sample) else sample


def arrays_of(sample: Any) -> list[Stored]:
    return list({id(leaf): leaf for leaf in leaves(sample) if isinstance(leaf, Stored)}.values())
