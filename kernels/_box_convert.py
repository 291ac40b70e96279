"""The Triton kernel of box conversion. A program loads ROWS boxes, and each thread converts its own."""

# Triton has no lists, so tuples are extended in place of them, which changes their type.

import triton
import triton.language as tl

from fastcore.kernels._box import load_boxes, store_boxes
from fastcore.kernels._common import divide


@triton.jit
def _from_bits(bits: tl.tensor, like: tl.tensor) -> tl.tensor:
    return tl.cast(bits, tl.int64).to(tl.float64, bitcast=True).to(like.dtype)


@triton.jit
def _clamp(x: tl.tensor, low: tl.tuple, high: tl.tuple, C: tl.constexpr) -> tl.tensor:
    """NaN stays NaN."""
    if low is not None:
        x = tl.where(x < _from_bits(low[C], x), _from_bits(low[C], x), x)
    if high is not None:
        x = tl.where(x > _from_bits(high[C], x), _from_bits(high[C], x), x)
    return x


@triton.jit(do_not_specialize=["count"])
def box_convert_kernel(
    boxes: tl.tensor,  # (count, COLUMNS)
    result: tl.tensor,  # output: (count, COLUMNS)
    count: tl.tensor,
    first_weight: tl.tuple,
    second_weight: tl.tuple,
    low: tl.tuple,
    high: tl.tuple,
    divisor: tl.tuple,
    factor: tl.tuple,
    offset: tl.tuple,
    FIRST: tl.constexpr,
    SECOND: tl.constexpr,
    COLUMNS: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """The tuples are the fields of a `Plan`. Each float is passed as the integer with its fp64 bits."""
    WIDTH: tl.constexpr = len(FIRST)
    first = tl.program_id(0).to(tl.int64) * ROWS
    row = first + tl.arange(0, ROWS)
    valid, start = row < count, row * COLUMNS
    if COLUMNS == WIDTH:
        inputs = load_boxes(boxes, first, count, WIDTH, ROWS)
    else:
        inputs = ()
        for c in tl.static_range(WIDTH):
            inputs += (tl.load(boxes + start + c, mask=valid),)
    outputs = ()
    for c in tl.static_range(WIDTH):
        y = _clamp(inputs[FIRST[c]], low, high, FIRST[c])
        y *= _from_bits(first_weight[c], y)
        if SECOND[c] >= 0:
            y += _from_bits(second_weight[c], y) * _clamp(inputs[SECOND[c]], low, high, SECOND[c])
        if divisor is not None:
            y = divide(y, _from_bits(divisor[c], y))
        if factor is not None:
            y *= _from_bits(factor[c], y)
        if offset is not None:
            y += _from_bits(offset[c], y)
        outputs += (y,)
    if COLUMNS == WIDTH:
        store_boxes(result, outputs, first, count, WIDTH, ROWS)
    else:
        for c in tl.static_range(WIDTH):
            tl.store(result + start + c, outputs[c], mask=valid)
        for column in range(WIDTH, COLUMNS, 8):  # 8: a 32-byte sector of each row at a time
            rest = column + tl.arange(0, 8)[None, :]
            offsets, inside = start[:, None] + rest, valid[:, None] & (rest < COLUMNS)
            tl.store(result + offsets, tl.load(boxes + offsets, mask=inside), mask=inside)
