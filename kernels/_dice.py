"""Triton kernels of the Dice family: gather the sums, finish the loss, and write the gradient."""

import triton
import triton.language as tl

from fastcore.kernels._dice_math import gradient_of, masks, summands
from fastcore.kernels._volume import blocks_of, place, read, tile_of, write


@triton.jit
def _weight(weights: tl.tensor, step: tl.tensor, c: tl.tensor, first: tl.tensor, channels: tl.tensor) -> tl.tensor:
    """The weight of channel c, among those given for the channels from `first` on."""
    if weights is None:
        weight = tl.full(c.shape, 1.0, tl.float32)
    else:
        weight = tl.load(weights + (c - first) * step, mask=(c >= first) & (c < channels), other=0.0)
    return weight


@triton.jit
def _fp32(numbers: tl.tuple) -> tuple:
    return [tl.cast(number, tl.float32) for number in numbers]  # type: ignore[return-value]


@triton.jit(do_not_specialize=["pos_step", "first", "ignore_index", "batch", "channels", "voxels", "splits", "each"])
def gather_sums(
    logits: tl.tensor,
    logit_strides: tl.tuple,
    labels: tl.tensor,
    label_strides: tl.tuple,
    pos_weights: tl.tensor,
    pos_step: tl.tensor,
    first: tl.tensor,
    ignore_index: tl.tensor,
    numbers: tl.tuple,
    parts: tl.tensor,
    batch: tl.tensor,
    channels: tl.tensor,
    voxels: tl.tensor,
    splits: tl.tensor,
    each: tl.tensor,
    ACTIVATION: tl.constexpr,
    FORM: tl.constexpr,
    TERM: tl.constexpr,
    INDICES: tl.constexpr,
    MASS: tl.constexpr,
    DENSE: tl.constexpr,
    CHANNELS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Write the sums over `each` blocks to parts[sum, channel, sample, split]."""
    b, c, split, row = place(channels, splits, voxels, CHANNELS, DENSE)
    real = c < channels
    pos_weight = _weight(pos_weights, pos_step, c, first, channels)
    overlap = tl.zeros((CHANNELS, BLOCK), tl.float32)
    miss, term, mass = overlap, overlap, overlap
    block, last = blocks_of(row, split, each, BLOCK)
    while block < last:
        tile, inside = tile_of(row, block, BLOCK)
        x = read(logits, logit_strides, tile, c, channels, False, DENSE)
        t = read(labels, label_strides, tile, c, channels, INDICES, DENSE)
        t, keep = masks(t, c, channels, ignore_index, INDICES)
        new = summands(x, t, keep, real, pos_weight, _fp32(numbers), ACTIVATION, FORM, TERM, ignore_index is not None)
        overlap += tl.where(inside, new[0], 0.0)
        miss += tl.where(inside, new[1], 0.0)
        term += tl.where(inside, new[2], 0.0)
        if MASS:
            mass += tl.where(inside, t, 0.0)
        block += 1
    out, plane = parts + (c * batch + b) * splits + split, tl.cast(channels, tl.int64) * batch * splits
    tl.store(out, tl.sum(overlap, 1)[:, None], mask=real)
    tl.store(out + plane, tl.sum(miss, 1)[:, None], mask=real)
    tl.store(out + 2 * plane, tl.sum(term, 1)[:, None], mask=real)
    if MASS:
        tl.store(out + 3 * plane, tl.sum(mass, 1)[:, None], mask=real)


@triton.jit
def _add_up(rows: tl.tensor, real: tl.tensor, length: tl.tensor, plane: tl.tensor, COUNT: tl.constexpr) -> tuple:
    """The fp64 sums of the first `length` parts of some rows, in COUNT planes: one or three."""
    COLUMNS: tl.constexpr = 128
    first = tl.zeros(rows.shape, tl.float64)
    second, third = first, first
    column = length * 0
    while column < length:
        j = column + tl.arange(0, COLUMNS)[None, :]
        inside, pointers = real[:, None] & (j < length), rows[:, None] + j
        first += tl.sum(tl.load(pointers, mask=inside, other=0.0).to(tl.float64), 1)
        if COUNT == 3:
            second += tl.sum(tl.load(pointers + plane, mask=inside, other=0.0).to(tl.float64), 1)
            third += tl.sum(tl.load(pointers + 2 * plane, mask=inside, other=0.0).to(tl.float64), 1)
        column += COLUMNS
    return first, second, third


@triton.jit(do_not_specialize=["step", "term_step", "first", "first_term", "rows", "channels", "length"])
def finish(
    parts: tl.tensor,
    weights: tl.tensor,
    step: tl.tensor,
    first: tl.tensor,
    term_weights: tl.tensor,
    term_step: tl.tensor,
    first_term: tl.tensor,
    losses: tl.tensor,
    slopes: tl.tensor,
    rows: tl.tensor,
    channels: tl.tensor,
    length: tl.tensor,
    smooth_nr: tl.tensor,
    smooth_dr: tl.tensor,
    smooth_gap: tl.tensor,
    dice_scale: tl.tensor,
    term_scale: tl.tensor,
    MASS: tl.constexpr,
    REDUCE: tl.constexpr,
    CELLS: tl.constexpr,
) -> None:
    """Add up the parts in fp64 and in a fixed order, and write the loss and slopes. One program.

    A cell is one channel of one row of losses, and has `length` parts.
    """
    cells = tl.cast(channels, tl.int64) * rows
    plane, total = cells * length, tl.zeros((CELLS,), tl.float64)
    by_term = tl.cast(term_scale, tl.float64)
    if MASS:
        mass, start = total, cells * 0
        while start < cells:
            cell = start + tl.arange(0, CELLS)
            weight = _weight(term_weights, term_step, cell // rows, first_term, channels)
            mass += weight * _add_up(parts + 3 * plane + cell * length, cell < cells, length, plane, 1)[0]
            start += CELLS
        by_term /= tl.sum(mass)
    start = cells * 0
    while start < cells:
        cell = start + tl.arange(0, CELLS)
        real, c = cell < cells, cell // rows
        overlap, miss, term = _add_up(parts + cell * length, real, length, plane, 3)
        counted, termed = real & (c >= first), real & (c >= first_term)
        weight = _weight(weights, step, c, first, channels)
        weight = tl.where(weight < 0, float("nan"), weight)  # the host cannot look without a sync
        lost = tl.where(counted, miss + smooth_gap, 0.0)
        hit = tl.where(counted, 2 * overlap + smooth_nr, 0.0)
        inverse = 1 / tl.where(counted, 2 * overlap + miss + smooth_dr, 1.0)
        by_whole = inverse * dice_scale * weight
        scale = tl.where(termed, by_term * _weight(term_weights, term_step, c, first_term, channels), 0.0)
        loss = by_whole * lost + scale * tl.where(termed, term, 0.0)
        out = cell % rows * channels + c
        tl.store(slopes + 3 * out, by_whole * -2 * lost * inverse, mask=real)
        tl.store(slopes + 3 * out + 1, by_whole * hit * inverse, mask=real)
        tl.store(slopes + 3 * out + 2, scale, mask=real)
        if REDUCE:
            total += loss
        else:
            tl.store(losses + out, loss, mask=real)
        start += CELLS
    if REDUCE:
        tl.store(losses, tl.sum(total))


@triton.jit(
    do_not_specialize=["pos_step", "first", "ignore_index", "row_step", "upstream_step", "channels", "voxels", "blocks"]
)
def write_gradient(
    logits: tl.tensor,
    logit_strides: tl.tuple,
    labels: tl.tensor,
    label_strides: tl.tuple,
    pos_weights: tl.tensor,
    pos_step: tl.tensor,
    first: tl.tensor,
    ignore_index: tl.tensor,
    numbers: tl.tuple,
    gradient: tl.tensor,
    gradient_strides: tl.tuple,
    slopes: tl.tensor,
    row_step: tl.tensor,
    upstreams: tl.tensor,
    upstream_step: tl.tensor,
    channels: tl.tensor,
    voxels: tl.tensor,
    blocks: tl.tensor,
    ACTIVATION: tl.constexpr,
    FORM: tl.constexpr,
    TERM: tl.constexpr,
    INDICES: tl.constexpr,
    DENSE: tl.constexpr,
    CHANNELS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Write one tile of the gradient."""
    b, c, block, row = place(channels, blocks, voxels, CHANNELS, DENSE)
    real = c < channels
    tile, _inside = tile_of(row, block, BLOCK)
    x = read(logits, logit_strides, tile, c, channels, False, DENSE)
    t = read(labels, label_strides, tile, c, channels, INDICES, DENSE)
    t, keep = masks(t, c, channels, ignore_index, INDICES)

    cell = b * row_step + c
    upstream = tl.load(upstreams + cell * upstream_step, mask=real, other=0.0)
    own = (
        upstream * tl.load(slopes + 3 * cell, mask=real, other=0.0),
        upstream * tl.load(slopes + 3 * cell + 1, mask=real, other=0.0),
        upstream * tl.load(slopes + 3 * cell + 2, mask=real, other=0.0),
    )
    pos_weight = _weight(pos_weights, pos_step, c, first, channels)
    g = gradient_of(x, t, keep, real, pos_weight, _fp32(numbers), own, ACTIVATION, FORM, TERM, ignore_index is not None)
    write(gradient, gradient_strides, tile, c, channels, g, DENSE)
