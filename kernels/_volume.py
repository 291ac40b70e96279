"""Device functions that read a (batch, channel, voxel) tensor in tiles of CHANNELS x BLOCK.

A program works on one sample. It takes either one channel, or all of them padded to a power of two.
"""

import triton
import triton.language as tl

ALIGN = tl.constexpr(16)  # elements; a whole number of 128-bit loads in any dtype


@triton.jit
def place(
    channels: tl.tensor, pieces: tl.tensor, voxels: tl.tensor, CHANNELS: tl.constexpr, DENSE: tl.constexpr
) -> tuple:
    """This program's sample, column of channels and piece of the voxels; and where its row starts.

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
    return b, first + tl.arange(0, CHANNELS)[:, None], program // groups % pieces, origin, lead


@triton.jit
def at(
    data: tl.tensor, strides: tl.tuple, b: tl.tensor, c: tl.tensor, origin: tl.tensor, i: tl.tensor, DENSE: tl.constexpr
) -> tl.tensor:
    return data + origin + i if DENSE else data + b * strides[0] + c * strides[1] + i * strides[2]


@triton.jit
def read(pointers: tl.tensor, real: tl.tensor, inside: tl.tensor, whole: tl.tensor) -> tl.tensor:
    """A tile as fp32, with zeros outside the `real` channels and the voxels `inside`."""
    if whole:  # a mask that varies along the voxels would make the loads scalar
        values = tl.where(real, tl.load(pointers, mask=real).to(tl.float32), 0.0)
    else:
        values = tl.where(real & inside, tl.load(pointers, mask=real & inside).to(tl.float32), 0.0)
    return values


@triton.jit
def across(values: tl.tensor) -> tl.tensor:
    """Each voxel's sum over the channels."""
    return tl.sum(values, 0)[None, :]


@triton.jit
def kept(labels: tl.tensor, c: tl.tensor, channels: tl.tensor, ignore_index: tl.tensor) -> tl.tensor:
    """Each voxel's share in the sums. fastcore/_backends/reference/labels.py defines it."""
    if labels.shape[0] == 1:
        share = tl.where(labels != ignore_index, 1.0, 0.0)
    else:
        named = (ignore_index >= 0) & (ignore_index < channels)
        total = across(tl.where((c == ignore_index) | ~named, labels, 0.0))
        share = tl.where(named, 1 - total, tl.where(total > 0, 1.0, 0.0))
    return share
