"""The Triton kernel of the Dice metric. fastcore/_ops/dice_metric/reference.py defines it."""

import triton
import triton.language as tl

from fastcore.kernels._volume import blocks_of, kept, place, read, tile_of

INDICES, THRESHOLD, ARGMAX = tl.constexpr(1), tl.constexpr(2), tl.constexpr(3)


@triton.jit
def _winner(x: tl.tensor, c: tl.tensor, channels: tl.tensor) -> tl.tensor:
    """As torch.argmax: the first of equals, and the first NaN before any number."""
    top = tl.max(tl.where((c < channels) & (x == x), x, -float("inf")), 0)[None, :]
    rank = tl.where(x != x, c - channels, tl.where(x == top, c, channels))
    best = tl.min(rank, 0)[None, :]
    return tl.where(best < 0, best + channels, best)


@triton.jit(do_not_specialize=["ignore_index", "channels", "voxels", "splits", "each"])
def count(
    prediction: tl.tensor,
    prediction_strides: tl.tuple,
    labels: tl.tensor,
    label_strides: tl.tuple,
    ignore_index: tl.tensor,
    parts: tl.tensor,
    channels: tl.tensor,
    voxels: tl.tensor,
    splits: tl.tensor,
    each: tl.tensor,
    READING: tl.constexpr,
    LABEL_INDICES: tl.constexpr,
    DENSE: tl.constexpr,
    CHANNELS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Write the three counts over `each` blocks to parts[sample, split, class]."""
    b, c, split, row = place(channels, splits, voxels, CHANNELS, DENSE)
    value = tl.where(channels == 1, 1, c).to(tl.float32)  # a lone class is the one whose value is 1
    both = tl.zeros((CHANNELS, BLOCK), tl.float32)
    predicted, labelled = both, both
    block, last = blocks_of(row, split, each, BLOCK)
    while block < last:
        tile, inside = tile_of(row, block, BLOCK)
        x = read(prediction, prediction_strides, tile, c, channels, READING == INDICES, DENSE)
        y = read(labels, label_strides, tile, c, channels, LABEL_INDICES, DENSE)
        if READING == ARGMAX:
            hit = _winner(x, c.to(tl.int32), tl.cast(channels, tl.int32)) == c.to(tl.int32)
        else:
            hit = x == value if READING == INDICES else x >= 0 if READING == THRESHOLD else x != 0
        keep = tl.where(inside, 1.0 if ignore_index is None else kept(y, c, channels, ignore_index), 0.0)
        t = keep * (tl.where(y == value, 1.0, 0.0) if LABEL_INDICES else y)
        hit &= keep != 0
        both += tl.where(hit, t, 0.0)
        predicted += tl.where(hit, 1.0, 0.0)
        labelled += t
        block += 1
    out = parts + ((b * splits + split) * channels + c) * 3
    tl.store(out, tl.sum(both, 1)[:, None], mask=c < channels)
    tl.store(out + 1, tl.sum(predicted, 1)[:, None], mask=c < channels)
    tl.store(out + 2, tl.sum(labelled, 1)[:, None], mask=c < channels)
