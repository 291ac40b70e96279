"""Box conversion. A program loads whole rows at once, and each thread recombines the columns of its own."""

# Triton has no lists, so tuples grow.
# mypy: disable-error-code="assignment"

import triton
import triton.language as tl

from fastcore.kernels._box import read_boxes, write_boxes
from fastcore.kernels._common import divide


@triton.jit
def _number(bits: tl.tensor, like: tl.tensor) -> tl.tensor:
    return tl.cast(bits, tl.int64).to(tl.float64, bitcast=True).to(like.dtype)


@triton.jit
def _clamp(x: tl.tensor, low: tl.tuple, high: tl.tuple, C: tl.constexpr) -> tl.tensor:
    """NaN stays NaN."""
    if low is not None:
        x = tl.where(x < _number(low[C], x), _number(low[C], x), x)
    if high is not None:
        x = tl.where(x > _number(high[C], x), _number(high[C], x), x)
    return x


@triton.jit(do_not_specialize=["count"])
def convert(
    boxes: tl.tensor,
    result: tl.tensor,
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
    """The tuples are a Plan's numbers, as the bits of fp64."""
    WIDTH: tl.constexpr = len(FIRST)
    first = tl.program_id(0).to(tl.int64) * ROWS
    row = first + tl.arange(0, ROWS)
    real, start = row < count, row * COLUMNS
    if COLUMNS == WIDTH:
        given = read_boxes(boxes, first, count, WIDTH, ROWS)
    else:
        given = ()
        for c in tl.static_range(WIDTH):
            given += (tl.load(boxes + start + c, mask=real),)
    made = ()
    for c in tl.static_range(WIDTH):
        y = _clamp(given[FIRST[c]], low, high, FIRST[c])
        y *= _number(first_weight[c], y)
        if SECOND[c] >= 0:
            y += _number(second_weight[c], y) * _clamp(given[SECOND[c]], low, high, SECOND[c])
        if divisor is not None:
            y = divide(y, _number(divisor[c], y))
        if factor is not None:
            y *= _number(factor[c], y)
        if offset is not None:
            y += _number(offset[c], y)
        made += (y,)
    if COLUMNS == WIDTH:
        write_boxes(result, made, first, count, WIDTH, ROWS)
    else:
        for c in tl.static_range(WIDTH):
            tl.store(result + start + c, made[c], mask=real)
        for column in range(WIDTH, COLUMNS, 8):  # 8: a 32-byte sector of each row at a time
            rest = column + tl.arange(0, 8)[None, :]
            places, inside = start[:, None] + rest, real[:, None] & (rest < COLUMNS)
            tl.store(result + places, tl.load(boxes + places, mask=inside), mask=inside)
