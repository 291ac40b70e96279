"""Reads the voxels of a NIfTI file whose header nibabel has read, in the file's own dtype and order of axes."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from isal import igzip

_INT16 = np.iinfo(np.int16)


def read_voxels(proxy: Any) -> np.ndarray:
    """What `np.asarray(proxy)` gives, for nibabel's `ArrayProxy`, but perhaps in a narrower dtype."""
    name, size = str(proxy.file_like), math.prod(proxy.shape) * proxy.dtype.itemsize
    data = np.empty(size, np.uint8)
    with igzip.open(name) if name.lower().endswith(".gz") else open(name, "rb") as file:
        file.seek(proxy.offset)
        count = file.readinto(data.data)
        file.read(1)  # at the end of a gzip stream, this checks its CRC
    if count < size:
        raise EOFError(f"its header promises {size} bytes of voxels, and it holds {count}")
    voxels = data.view(proxy.dtype).reshape(proxy.shape, order=proxy.order)
    return _scaled(voxels.astype(voxels.dtype.newbyteorder("="), copy=False), float(proxy.slope), float(proxy.inter))


def scaled_dtype(proxy: Any) -> np.dtype[Any]:
    """The dtype of `np.asarray(proxy)`."""
    return proxy.dtype if (proxy.slope, proxy.inter) == (1, 0) else np.dtype(np.float64)


def _scaled(voxels: np.ndarray, slope: float, intercept: float) -> np.ndarray:
    # CT is often stored as 16-bit integers with an intercept of -1024, which int16 holds.
    needs_change = voxels.dtype == np.uint16 or (voxels.dtype == np.int16 and intercept != 0)
    if needs_change and slope == 1 and intercept.is_integer():
        low, high = int(voxels.min()), int(voxels.max())
        if _INT16.min <= min(low + intercept, intercept) and max(high, high + intercept, intercept) <= _INT16.max:
            voxels = voxels.view(np.int16)
            return np.add(voxels, np.int16(intercept), out=voxels) if intercept else voxels
    if (slope, intercept) == (1, 0):
        return voxels
    scaled = np.multiply(voxels, slope, dtype=np.float64)
    return np.add(scaled, intercept, out=scaled) if intercept else scaled
