"""The Triton kernel of the Dice metric. fastcore/_ops/dice_metric/reference.py defines it."""

import triton
import triton.language as tl

from fastcore.kernels._volume import block_range, ignore_weights, load_tile, locate_program, locate_tile

INDICES, THRESHOLD, ARGMAX = tl.constexpr(1), tl.constexpr(2), tl.constexpr(3)


@triton.jit
def _argmax(x: tl.tensor, c: tl.tensor, channels: tl.tensor) -> tl.tensor:
    """As in torch.argmax, the first of equal values wins, and the first NaN wins over any number."""
    top = tl.max(tl.where((c < channels) & (x == x), x, -float("inf")), 0)[None, :]
    rank = tl.where(x != x, c - channels, tl.where(x == top, c, channels))
    best = tl.min(rank, 0)[None, :]
    return tl.where(best < 0, best + channels, best)


@triton.jit(do_not_specialize=["ignore_index", "channels", "voxels", "splits", "blocks_per_program"])
def dice_metric_kernel(
    prediction: tl.tensor,  # (batch, channels, voxels), or one channel if KIND is INDICES
    prediction_strides: tl.tuple,
    labels: tl.tensor,  # (batch, channels, voxels), or one channel if LABEL_INDICES
    label_strides: tl.tuple,
    ignore_index: tl.tensor,
    parts: tl.tensor,  # output: (batch, splits, channels, 3)
    channels: tl.tensor,
    voxels: tl.tensor,
    splits: tl.tensor,
    blocks_per_program: tl.tensor,
    KIND: tl.constexpr,
    LABEL_INDICES: tl.constexpr,
    DENSE: tl.constexpr,
    CHANNELS: tl.constexpr,
    BLOCK: tl.constexpr,
    RUN: tl.constexpr,
) -> None:
    """Count the intersection, the predicted and the labelled voxels in `blocks_per_program` blocks of one row."""
    b, c, split, row = locate_program(channels, splits, voxels, CHANNELS, DENSE)
    value = tl.where(channels == 1, 1, c).to(tl.float32)  # with one class, that class is the value 1
    intersection = tl.zeros((CHANNELS, BLOCK), tl.float32)
    predicted, labelled = intersection, intersection
    block, last = block_range(row, split, blocks_per_program, BLOCK)
    while block < last:
        tile, inside = locate_tile(row, block, BLOCK, RUN)
        x = load_tile(prediction, prediction_strides, tile, c, channels, KIND == INDICES, DENSE)
        y = load_tile(labels, label_strides, tile, c, channels, LABEL_INDICES, DENSE)
        if KIND == ARGMAX:
            hit = _argmax(x, c.to(tl.int32), tl.cast(channels, tl.int32)) == c.to(tl.int32)
        else:
            hit = x == value if KIND == INDICES else x >= 0 if KIND == THRESHOLD else x != 0
        keep = tl.where(inside, 1.0 if ignore_index is None else ignore_weights(y, c, channels, ignore_index), 0.0)
        t = keep * (tl.where(y == value, 1.0, 0.0) if LABEL_INDICES else y)
        hit &= keep != 0
        intersection += tl.where(hit, t, 0.0)
        predicted += tl.where(hit, 1.0, 0.0)
        labelled += t
        block += 1
    out = parts + ((b * splits + split) * channels + c) * 3
    tl.store(out, tl.sum(intersection, 1)[:, None], mask=c < channels)
    tl.store(out + 1, tl.sum(predicted, 1)[:, None], mask=c < channels)
    tl.store(out + 2, tl.sum(labelled, 1)[:, None], mask=c < channels)
