"""Finds the narrowest dtype that holds a tensor exactly."""

from __future__ import annotations

import torch
from torch import Tensor

from fastcore._ops.select import extension, implementation, select

_NARROW = (torch.uint8, torch.int16, torch.int32)
_CPP_DTYPES = (torch.float32, torch.float64, torch.int16, torch.int32, torch.int64)
_BITS = {2: torch.int16, 4: torch.int32, 8: torch.int64}
_CHUNK = 2**20  # elements checked at a time by torch, which needs temporaries


def narrowest(tensor: Tensor) -> Tensor:
    """The tensor as uint8, int16 or int32 with the same axis order, if one is narrower and exact. Else the tensor."""
    if tensor.dtype not in (*_CPP_DTYPES, torch.float16, torch.bfloat16) or tensor.is_meta:
        return tensor
    for dtype in _NARROW:
        if dtype.itemsize < tensor.itemsize:
            narrow = torch.empty_like(tensor, dtype=dtype)
            # A cache must accept any tensor, so one that C++ cannot read is no error, even if that backend is forced.
            supported = tensor.is_cpu and tensor.dtype in _CPP_DTYPES and narrow.stride() == tensor.stride()
            backend = select("narrow", tensor.device) if supported else "reference"
            if implementation("narrow", backend).cast(tensor, narrow):
                return narrow
    return tensor


def cpu_cast(wide: Tensor, narrow: Tensor) -> bool:
    return extension().narrow(wide, narrow)


def reference_cast(wide: Tensor, narrow: Tensor) -> bool:
    """Copy `wide` into `narrow`, and return whether every value survived."""
    order, bits = sorted(range(wide.dim()), key=narrow.stride, reverse=True), _BITS[wide.itemsize]
    for part, out in zip(*(t.permute(order).reshape(-1).split(_CHUNK) for t in (wide, narrow)), strict=True):
        # Compare bits, since -0.0 equals 0.0. This also catches a cast that overflowed.
        if not torch.equal(out.copy_(part).to(wide.dtype).view(bits), part.view(bits)):
            return False
    return True
