"""Reads the voxels of a NIfTI file whose header nibabel has read, for the transforms and for the commands."""

from __future__ import annotations

import math
import os
from collections.abc import Sequence
from typing import Any, BinaryIO

import numpy as np
from isal import igzip_lib

_INT16 = np.iinfo(np.int16)
_CHUNK_BYTES = 2**18  # small enough to stay in the cache between inflating and copying


def read_stored(name: str | os.PathLike[str], offset: int, dtype: np.dtype[Any], shape: Sequence[int]) -> np.ndarray:
    """The unscaled voxels, in the machine's byte order. A damaged file raises `OSError` or `EOFError`."""
    # nibabel's own reader clears the whole buffer first, so a false header would cost all the memory that it claims.
    data = np.empty(math.prod(shape) * dtype.itemsize, np.uint8)
    with open(name, "rb") as file:
        if os.fspath(name).lower().endswith(".gz"):
            count = _inflate(file, offset, data.data)
        else:
            file.seek(offset)
            count = file.readinto(data.data)
    if count < len(data):
        raise EOFError(f"it ends before the {len(data):,} bytes of voxels that its header declares")
    return data.view(dtype).reshape(shape, order="F").astype(dtype.newbyteorder("="), copy=False)


def read_voxels(proxy: Any) -> np.ndarray:
    """What `np.asarray(proxy)` gives, for nibabel's `ArrayProxy`, but perhaps in a narrower dtype."""
    voxels = read_stored(proxy.file_like, proxy.offset, proxy.dtype, proxy.shape)
    return _scaled(voxels, float(proxy.slope), float(proxy.inter))


def scaled_dtype(proxy: Any) -> np.dtype[Any]:
    """The dtype of `np.asarray(proxy)`."""
    return proxy.dtype if (proxy.slope, proxy.inter) == (1, 0) else np.dtype(np.float64)


def _inflate(file: BinaryIO, offset: int, out: memoryview) -> int:
    """Fill `out` from `offset` on, and return how many bytes the gzip members that it took have after `offset`.

    Those members are inflated to their ends, which checks their CRCs. Whatever follows is ignored, as by nibabel;
    `igzip.open` would read ahead and refuse it.
    """
    position = -offset
    while position < len(out) and (first := file.read(1)):
        if first == b"\0":  # padding between members
            continue
        file.seek(-1, os.SEEK_CUR)
        member = igzip_lib.IgzipDecompressor(igzip_lib.DECOMP_GZIP)
        while not member.eof:
            compressed = file.read(_CHUNK_BYTES) if member.needs_input else b""
            is_starved = member.needs_input and not compressed
            try:
                chunk = member.decompress(compressed, _CHUNK_BYTES)
            except igzip_lib.IsalError as error:  # type: ignore[misc]  # isal declares it as an instance
                raise OSError("CRC check failed" if "checksum" in str(error) else f"bad gzip stream: {error}") from None
            if is_starved and not chunk and not member.eof:
                raise EOFError("Compressed file ended before the end of its stream")
            start, stop = max(position, 0), min(position + len(chunk), len(out))
            if start < stop:
                out[start:stop] = memoryview(chunk)[start - position : stop - position]
            position += len(chunk)
        file.seek(-len(member.unused_data), os.SEEK_CUR)
    return position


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
