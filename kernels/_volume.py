"""Device functions that read a (batch, channel, voxel) tensor in tiles of CHANNELS x BLOCK.

A program works on one sample. It takes either one channel, or all of them padded to a power of two.
"""

import triton
import triton.language as tl

from fastcore.kernels._common import narrow

ALIGN = tl.constexpr(16)  # elements; a whole number of 128-bit loads in any dtype


@triton.jit
def place(
    channels: tl.tensor, pieces: tl.tensor, voxels: tl.tensor, CHANNELS: tl.constexpr, DENSE: tl.constexpr
) -> tuple:
    """This program's sample, column of channels and piece of the voxels; and its row, for `tile_of`.

    DENSE means one channel of contiguous tensors. Its blocks then start at `origin`, the aligned offset below the
    row, so that loads stay wide when the length is odd. The row starts `lead` elements later.
    """
    program = tl.program_id(0).to(tl.int64)
    groups = channels if CHANNELS == 1 else 1
    first = program % groups
    b = program // groups // pieces
    offset = (b * channels + first) * voxels
    origin = offset // ALIGN * ALIGN
    lead = offset - origin if DENSE else offset * 0
    return b, first + tl.arange(0, CHANNELS)[:, None], program // groups % pieces, (b, origin, lead, lead + voxels)


@triton.jit
def blocks_of(row: tl.tuple, piece: tl.tensor, each: tl.tensor, BLOCK: tl.constexpr) -> tuple:
    """The first block of a piece of `each` blocks, and the one after its last."""
    return piece * each, tl.minimum((piece + 1) * each, (row[3] + BLOCK - 1) // BLOCK)


@triton.jit
def tile_of(row: tl.tuple, block: tl.tensor, BLOCK: tl.constexpr) -> tuple:
    """One block, for `read` and `write`; and which of its voxels are inside the row."""
    b, origin, lead, end = row
    start = block * BLOCK
    i = start + tl.arange(0, BLOCK)[None, :]
    inside = (i >= lead) & (i < end)
    return (b, origin, i, inside, (start >= lead) & (start + BLOCK <= end)), inside


@triton.jit
def _pointers(data: tl.tensor, strides: tl.tuple, tile: tl.tuple, c: tl.tensor, DENSE: tl.constexpr) -> tuple:
    b, origin, i, inside, whole = tile
    return data + origin + i if DENSE else data + b * strides[0] + c * strides[1] + i * strides[2], inside, whole


@triton.jit
def read(
    data: tl.tensor,
    strides: tl.tuple,
    tile: tl.tuple,
    c: tl.tensor,
    channels: tl.tensor,
    LONE: tl.constexpr,
    DENSE: tl.constexpr,
) -> tl.tensor:
    """A tile as fp32, with zeros outside the tensor. LONE says that it has one channel, as class indices do."""
    own = tl.zeros((1, 1), tl.int64) if LONE else c
    pointers, inside, whole = _pointers(data, strides, tile, own, DENSE)
    real = own < channels
    if whole:  # a mask that varies along the voxels would make the loads scalar
        values = tl.where(real, tl.load(pointers, mask=real).to(tl.float32), 0.0)
    else:
        values = tl.where(real & inside, tl.load(pointers, mask=real & inside).to(tl.float32), 0.0)
    return values


@triton.jit
def write(
    data: tl.tensor,
    strides: tl.tuple,
    tile: tl.tuple,
    c: tl.tensor,
    channels: tl.tensor,
    values: tl.tensor,
    DENSE: tl.constexpr,
) -> None:
    pointers, inside, whole = _pointers(data, strides, tile, c, DENSE)
    values = narrow(values, data.dtype.element_ty)
    if whole:
        tl.store(pointers, values, mask=c < channels)
    else:
        tl.store(pointers, values, mask=(c < channels) & inside)


@triton.jit
def across(values: tl.tensor) -> tl.tensor:
    """Each voxel's sum over the channels."""
    return tl.sum(values, 0)[None, :]


@triton.jit
def kept(labels: tl.tensor, c: tl.tensor, channels: tl.tensor, ignore_index: tl.tensor) -> tl.tensor:
    """Each voxel's share in the sums. fastcore/_ops/labels.py defines it."""
    if labels.shape[0] == 1:
        share = tl.where(labels != ignore_index, 1.0, 0.0)
    else:
        named = (ignore_index >= 0) & (ignore_index < channels)
        total = across(tl.where((c == ignore_index) | ~named, labels, 0.0))
        share = tl.where(named, 1 - total, tl.where(total > 0, 1.0, 0.0))
    return share
