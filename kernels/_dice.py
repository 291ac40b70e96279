"""The Triton kernels of the Dice losses: two for the forward pass, and one for the backward pass."""

import triton
import triton.language as tl

from fastcore.kernels._dice_math import label_masks, voxel_gradient, voxel_terms
from fastcore.kernels._volume import block_range, load_tile, locate_program, locate_tile, store_tile


@triton.jit
def _weight(
    weights: tl.tensor, weight_stride: tl.tensor, c: tl.tensor, first: tl.tensor, channels: tl.tensor
) -> tl.tensor:
    """The weight of channel c, among those given for the channels from `first` on."""
    if weights is None:
        weight = tl.full(c.shape, 1.0, tl.float32)
    else:
        weight = tl.load(weights + (c - first) * weight_stride, mask=(c >= first) & (c < channels), other=0.0)
    return weight


@triton.jit
def _fp32(coefficients: tl.tuple) -> tuple:
    return [tl.cast(number, tl.float32) for number in coefficients]  # type: ignore[return-value]


@triton.jit(
    do_not_specialize=[
        "pos_weight_stride",
        "first",
        "ignore_index",
        "batch",
        "channels",
        "voxels",
        "splits",
        "blocks_per_program",
    ]
)
def dice_sums_kernel(
    logits: tl.tensor,  # (batch, channels, voxels)
    logit_strides: tl.tuple,
    labels: tl.tensor,  # the same, or (batch, 1, voxels) if INDICES
    label_strides: tl.tuple,
    pos_weights: tl.tensor,  # (1,), (channels - first,) or None
    pos_weight_stride: tl.tensor,
    first: tl.tensor,  # the first channel that has a second term
    ignore_index: tl.tensor,
    coefficients: tl.tuple,  # floats; see _dice_math.py
    logits_copy: tl.tensor,  # output: like the logits, or None
    logit_copy_strides: tl.tuple,
    labels_copy: tl.tensor,  # output: like the labels, or None
    label_copy_strides: tl.tuple,
    parts: tl.tensor,  # output: (4, channels, batch, splits)
    batch: tl.tensor,
    channels: tl.tensor,
    voxels: tl.tensor,
    splits: tl.tensor,
    blocks_per_program: tl.tensor,
    ACTIVATION: tl.constexpr,
    FORM: tl.constexpr,
    TERM: tl.constexpr,
    INDICES: tl.constexpr,
    WEIGHTED_MEAN: tl.constexpr,
    DENSE: tl.constexpr,
    CHANNELS: tl.constexpr,
    BLOCK: tl.constexpr,
    RUN: tl.constexpr,
) -> None:
    """Add up `blocks_per_program` blocks of one row, write the partial sums to `parts`, and copy the inputs."""
    b, c, split, row = locate_program(channels, splits, voxels, CHANNELS, DENSE)
    valid = c < channels
    pos_weight = _weight(pos_weights, pos_weight_stride, c, first, channels)
    intersection = tl.zeros((CHANNELS, BLOCK), tl.float32)
    mismatch, term, label_sum = intersection, intersection, intersection
    strays = tl.zeros((1, BLOCK), tl.float32)  # NaN once a class index is out of range
    block, last = block_range(row, split, blocks_per_program, BLOCK)
    while block < last:
        tile, inside = locate_tile(row, block, BLOCK, RUN)
        x = load_tile(logits, logit_strides, tile, c, channels, False, DENSE)
        t = load_tile(labels, label_strides, tile, c, channels, INDICES, DENSE)
        if logits_copy is not None:
            store_tile(logits_copy, logit_copy_strides, tile, c, channels, x, DENSE)
            label_channel = tl.zeros((1, 1), tl.int64) if INDICES else c
            store_tile(labels_copy, label_copy_strides, tile, label_channel, channels, t, DENSE)
        t, keep, stray = label_masks(t, c, channels, ignore_index, INDICES)
        strays += tl.where(inside, stray, 0.0)
        terms = voxel_terms(
            x, t, keep, valid, pos_weight, _fp32(coefficients), ACTIVATION, FORM, TERM, ignore_index is not None
        )
        intersection += tl.where(inside, terms[0], 0.0)
        mismatch += tl.where(inside, terms[1], 0.0)
        term += tl.where(inside, terms[2], 0.0)
        if WEIGHTED_MEAN:
            label_sum += tl.where(inside, t, 0.0)
        block += 1
    out, plane = parts + (c * batch + b) * splits + split, tl.cast(channels, tl.int64) * batch * splits
    tl.store(out, tl.sum(intersection, 1)[:, None], mask=valid)
    tl.store(out + plane, tl.sum(mismatch, 1)[:, None], mask=valid)
    tl.store(out + 2 * plane, tl.sum(term, 1)[:, None], mask=valid)
    if WEIGHTED_MEAN:
        tl.store(out + 3 * plane, tl.sum(label_sum, 1)[:, None], mask=valid)
    elif INDICES:
        tl.store(out + 3 * plane, tl.sum(strays), mask=valid)


@triton.jit
def _sum_parts(rows: tl.tensor, valid: tl.tensor, length: tl.tensor, plane: tl.tensor, COUNT: tl.constexpr) -> tuple:
    """The fp64 sums of the first `length` parts of some rows, in COUNT planes: one or three."""
    COLUMNS: tl.constexpr = 128
    first = tl.zeros(rows.shape, tl.float64)
    second, third = first, first
    column = length * 0
    while column < length:
        j = column + tl.arange(0, COLUMNS)[None, :]
        inside, pointers = valid[:, None] & (j < length), rows[:, None] + j
        first += tl.sum(tl.load(pointers, mask=inside, other=0.0).to(tl.float64), 1)
        if COUNT == 3:
            second += tl.sum(tl.load(pointers + plane, mask=inside, other=0.0).to(tl.float64), 1)
            third += tl.sum(tl.load(pointers + 2 * plane, mask=inside, other=0.0).to(tl.float64), 1)
        column += COLUMNS
    return first, second, third


@triton.jit(
    do_not_specialize=["weight_stride", "term_weight_stride", "first", "first_term", "rows", "channels", "length"]
)
def dice_finalize_kernel(
    parts: tl.tensor,  # (4, channels, rows, length)
    weights: tl.tensor,  # (1,), (channels - first,) or None
    weight_stride: tl.tensor,
    first: tl.tensor,
    term_weights: tl.tensor,  # (1,), (channels - first_term,) or None
    term_weight_stride: tl.tensor,
    first_term: tl.tensor,
    losses: tl.tensor,  # output: a scalar if REDUCE, else (rows, channels)
    sum_grads: tl.tensor,  # output: (rows, channels, 3)
    is_valid: tl.tensor,  # output, or None: 0 for a class index that is out of range or a negative weight, else 1
    rows: tl.tensor,  # 1 if the spec pools the batch, else the batch size
    channels: tl.tensor,
    length: tl.tensor,
    smooth_nr: tl.tensor,
    smooth_dr: tl.tensor,
    smooth_difference: tl.tensor,  # smooth_dr - smooth_nr, subtracted in fp64
    dice_scale: tl.tensor,
    term_scale: tl.tensor,
    INDICES: tl.constexpr,
    WEIGHTED_MEAN: tl.constexpr,
    REDUCE: tl.constexpr,
    CELLS: tl.constexpr,
) -> None:
    """Total the partial sums, in fp64 and in a fixed order, and write the loss and `sum_grads`. It is one program.

    A cell is one channel of one row of losses, and has `length` partial sums.
    """
    cells = tl.cast(channels, tl.int64) * rows
    plane, total = cells * length, tl.zeros((CELLS,), tl.float64)
    grad_term = tl.cast(term_scale, tl.float64)
    faults = tl.zeros((CELLS,), tl.int32)
    if WEIGHTED_MEAN or INDICES:
        label_sum, start = total, cells * 0
        while start < cells:
            cell = start + tl.arange(0, CELLS)
            weight = _weight(term_weights, term_weight_stride, cell // rows, first_term, channels)
            labels = _sum_parts(parts + 3 * plane + cell * length, cell < cells, length, plane, 1)[0]
            faults += tl.where(labels == labels, 0, 1)
            label_sum += weight * labels
            start += CELLS
        if WEIGHTED_MEAN:
            grad_term /= tl.sum(label_sum)
    start = cells * 0
    while start < cells:
        cell = start + tl.arange(0, CELLS)
        valid, c = cell < cells, cell // rows
        intersection, mismatch, term = _sum_parts(parts + cell * length, valid, length, plane, 3)
        has_dice, has_term = valid & (c >= first), valid & (c >= first_term)
        weight = _weight(weights, weight_stride, c, first, channels)
        faults += tl.where(weight < 0, 1, 0)
        numerator = tl.where(has_dice, mismatch + smooth_difference, 0.0)
        matched = tl.where(has_dice, 2 * intersection + smooth_nr, 0.0)
        inverse = 1 / tl.where(has_dice, 2 * intersection + mismatch + smooth_dr, 1.0)
        ratio_scale = inverse * dice_scale * weight
        scale = tl.where(has_term, grad_term * _weight(term_weights, term_weight_stride, c, first_term, channels), 0.0)
        loss = ratio_scale * numerator + scale * tl.where(has_term, term, 0.0)
        out = cell % rows * channels + c
        tl.store(sum_grads + 3 * out, ratio_scale * -2 * numerator * inverse, mask=valid)
        tl.store(sum_grads + 3 * out + 1, ratio_scale * matched * inverse, mask=valid)
        tl.store(sum_grads + 3 * out + 2, scale, mask=valid)
        if REDUCE:
            total += loss
        else:
            tl.store(losses + out, loss, mask=valid)
        start += CELLS
    if REDUCE:
        tl.store(losses, tl.sum(total))
    if is_valid is not None:
        tl.store(is_valid, tl.where(tl.sum(faults) == 0, 1.0, 0.0))


@triton.jit(
    do_not_specialize=[
        "pos_weight_stride",
        "first",
        "ignore_index",
        "row_stride",
        "grad_output_stride",
        "channels",
        "voxels",
        "blocks",
    ]
)
def dice_backward_kernel(
    logits: tl.tensor,  # (batch, channels, voxels)
    logit_strides: tl.tuple,
    labels: tl.tensor,  # the same, or (batch, 1, voxels) if INDICES
    label_strides: tl.tuple,
    pos_weights: tl.tensor,  # (1,), (channels - first,) or None
    pos_weight_stride: tl.tensor,
    first: tl.tensor,  # the first channel that has a second term
    ignore_index: tl.tensor,
    coefficients: tl.tuple,  # floats; see _dice_math.py
    gradient: tl.tensor,  # output: (batch, channels, voxels)
    gradient_strides: tl.tuple,
    sum_grads: tl.tensor,  # (1 or batch, channels, 3)
    row_stride: tl.tensor,
    grad_outputs: tl.tensor,  # a scalar, or (1 or batch, channels)
    grad_output_stride: tl.tensor,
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
    RUN: tl.constexpr,
) -> None:
    """Write one tile of the gradient."""
    b, c, block, row = locate_program(channels, blocks, voxels, CHANNELS, DENSE)
    valid = c < channels
    tile, _inside = locate_tile(row, block, BLOCK, RUN)
    x = load_tile(logits, logit_strides, tile, c, channels, False, DENSE)
    t = load_tile(labels, label_strides, tile, c, channels, INDICES, DENSE)
    t, keep, _stray = label_masks(t, c, channels, ignore_index, INDICES)

    cell = b * row_stride + c
    grad_output = tl.load(grad_outputs + cell * grad_output_stride, mask=valid, other=0.0)
    scaled_grads = (
        grad_output * tl.load(sum_grads + 3 * cell, mask=valid, other=0.0),
        grad_output * tl.load(sum_grads + 3 * cell + 1, mask=valid, other=0.0),
        grad_output * tl.load(sum_grads + 3 * cell + 2, mask=valid, other=0.0),
    )
    pos_weight = _weight(pos_weights, pos_weight_stride, c, first, channels)
    g = voxel_gradient(
        x,
        t,
        keep,
        valid,
        pos_weight,
        _fp32(coefficients),
        scaled_grads,
        ACTIVATION,
        FORM,
        TERM,
        ignore_index is not None,
    )
    store_tile(gradient, gradient_strides, tile, c, channels, g, DENSE)
