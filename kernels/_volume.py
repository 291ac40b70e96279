"""Device functions that read a (batch, channel, voxel) tensor in tiles of CHANNELS x BLOCK.

A program works on one sample. It takes either one channel, or all of them padded to a power of two.
"""

import triton
import triton.language as tl

from fastcore.kernels._common import narrow

ALIGN = tl.constexpr(16)  # elements; a whole number of 128-bit loads in any dtype


@triton.jit
def locate_program(
    channels: tl.tensor, splits: tl.tensor, voxels: tl.tensor, CHANNELS: tl.constexpr, DENSE: tl.constexpr
) -> tuple:
    """Return this program's sample, its channel indices, its split of the voxels, and its row for `locate_tile`.

    DENSE means that a program has one channel and the tensors are contiguous. Its blocks then start at `origin`, the
    aligned offset just before the row, so that loads stay wide when the length is odd. The row itself starts `padding`
    elements later.
    """
    program = tl.program_id(0).to(tl.int64)
    groups = channels if CHANNELS == 1 else 1
    first = program % groups
    b = program // groups // splits
    offset = (b * channels + first) * voxels
    origin = offset // ALIGN * ALIGN
    padding = offset - origin if DENSE else offset * 0
    return (
        b,
        first + tl.arange(0, CHANNELS)[:, None],
        program // groups % splits,
        (b, origin, padding, padding + voxels),
    )


@triton.jit
def block_range(row: tl.tuple, split: tl.tensor, blocks_per_program: tl.tensor, BLOCK: tl.constexpr) -> tuple:
    """The first block of a split, and the one after its last."""
    return split * blocks_per_program, tl.minimum((split + 1) * blocks_per_program, (row[3] + BLOCK - 1) // BLOCK)


@triton.jit
def locate_tile(row: tl.tuple, block: tl.tensor, BLOCK: tl.constexpr, RUN: tl.constexpr) -> tuple:
    """Return one block's position, for `load_tile` and `store_tile`, and a mask of its voxels inside the row.

    Unless RUN is 0, a thread takes no more than that many neighbouring voxels. Triton would otherwise widen the loads
    until the voxels no longer fill the program, and then spread the channels over the warps.
    """
    b, origin, padding, end = row
    start = block * BLOCK
    i = start + tl.arange(0, BLOCK)[None, :]
    if RUN > 0:
        i = tl.multiple_of(i, [1, RUN])
    inside = (i >= padding) & (i < end)
    return (b, origin, i, inside, (start >= padding) & (start + BLOCK <= end)), inside


@triton.jit
def _pointers(data: tl.tensor, strides: tl.tuple, tile: tl.tuple, c: tl.tensor, DENSE: tl.constexpr) -> tuple:
    b, origin, i, inside, is_full = tile
    return data + origin + i if DENSE else data + b * strides[0] + c * strides[1] + i * strides[2], inside, is_full


@triton.jit
def load_tile(
    data: tl.tensor,
    strides: tl.tuple,
    tile: tl.tuple,
    c: tl.tensor,
    channels: tl.tensor,
    ONE_CHANNEL: tl.constexpr,
    DENSE: tl.constexpr,
) -> tl.tensor:
    """Load a tile as fp32, with zeros outside the tensor. ONE_CHANNEL is for class indices."""
    channel = tl.zeros((1, 1), tl.int64) if ONE_CHANNEL else c
    pointers, inside, is_full = _pointers(data, strides, tile, channel, DENSE)
    valid = channel < channels
    if is_full:  # a mask that varies along the voxels would make the loads scalar
        values = tl.where(valid, tl.load(pointers, mask=valid).to(tl.float32), 0.0)
    else:
        values = tl.where(valid & inside, tl.load(pointers, mask=valid & inside).to(tl.float32), 0.0)
    return values


@triton.jit
def store_tile(
    data: tl.tensor,
    strides: tl.tuple,
    tile: tl.tuple,
    c: tl.tensor,
    channels: tl.tensor,
    values: tl.tensor,
    DENSE: tl.constexpr,
) -> None:
    pointers, inside, is_full = _pointers(data, strides, tile, c, DENSE)
    values = narrow(values, data.dtype.element_ty)
    if is_full:
        tl.store(pointers, values, mask=c < channels)
    else:
        tl.store(pointers, values, mask=(c < channels) & inside)


@triton.jit
def sum_channels(values: tl.tensor) -> tl.tensor:
    """Each voxel's sum over the channels."""
    return tl.sum(values, 0)[None, :]


@triton.jit
def ignore_weights(labels: tl.tensor, c: tl.tensor, channels: tl.tensor, ignore_index: tl.tensor) -> tl.tensor:
    """Each voxel's weight under `ignore_index`. fastcore/_ops/labels.py defines it."""
    if labels.shape[0] == 1:
        weight = tl.where(labels != ignore_index, 1.0, 0.0)
    else:
        is_channel = (ignore_index >= 0) & (ignore_index < channels)
        total = sum_channels(tl.where((c == ignore_index) | ~is_channel, labels, 0.0))
        weight = tl.where(is_channel, 1 - total, tl.where(total > 0, 1.0, 0.0))
    return weight
