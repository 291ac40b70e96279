"""IoU, GIoU and area of contiguous boxes, and their gradient. reference/box_overlap.py has the maths."""

# Triton has no lists, so tuples grow.
# mypy: disable-error-code="assignment"

import triton
import triton.language as tl

from fastcore.kernels._box import read_boxes, write_boxes
from fastcore.kernels._common import divide

GIOU, AREA = tl.constexpr(1), tl.constexpr(2)
EPSILON = tl.constexpr(2.0**-23)


@triton.jit
def _box(columns: tl.tuple, AXES: tl.constexpr) -> tl.tuple:
    """The low and high corners, the sides, and the area, which is NaN for a box that is inverted or not finite."""
    low, high, sides = (), (), ()
    for k in tl.static_range(AXES):
        low += (columns[k],)
        high += (columns[AXES + k],)
        sides += (high[k] - low[k],)
    area = _product(sides, AXES)
    valid = area < float("inf")
    for k in tl.static_range(AXES):
        valid &= sides[k] >= 0
    return low, high, sides, tl.where(valid, area, float("nan"))


@triton.jit
def _edge(boxes: tl.tensor, batch: tl.tensor, index: tl.tensor, count: tl.tensor, AXES: tl.constexpr) -> tl.tuple:
    """The boxes along one edge of a tile. Many threads read each one, so it comes from the cache."""
    columns = ()
    for c in tl.static_range(2 * AXES):
        columns += (tl.load(boxes + (batch * count + index) * 2 * AXES + c, mask=index < count, other=0.0),)
    return _box(columns, AXES)


@triton.jit
def _face(sides: tl.tuple, WITHOUT: tl.constexpr, AXES: tl.constexpr) -> tl.tensor:
    face = sides[(WITHOUT + 1) % AXES]
    if AXES == 3:
        face *= sides[(WITHOUT + 2) % AXES]
    return face


@triton.jit
def _product(sides: tl.tuple, AXES: tl.constexpr) -> tl.tensor:
    return _face(sides, AXES - 1, AXES) * sides[AXES - 1]


@triton.jit
def _pair(a: tl.tuple, b: tl.tuple, AXES: tl.constexpr) -> tl.tuple:
    gap, inner, outer = (), (), ()
    for k in tl.static_range(AXES):
        gap += (tl.minimum(a[1][k], b[1][k]) - tl.maximum(a[0][k], b[0][k]),)
        inner += (tl.maximum(gap[k], 0.0),)
        outer += (tl.maximum(a[1][k], b[1][k]) - tl.minimum(a[0][k], b[0][k]),)
    shared = _product(inner, AXES)
    return gap, inner, outer, shared, a[3] + b[3] - shared, _product(outer, AXES)


@triton.jit
def _value(a: tl.tuple, b: tl.tuple, MEASURE: tl.constexpr, AXES: tl.constexpr) -> tl.tensor:
    _, _, _, shared, joined, hull = _pair(a, b, AXES)
    value = a[3] if MEASURE == AREA else divide(shared, joined + EPSILON)
    if MEASURE == GIOU:
        value -= divide(hull - joined, hull + EPSILON)
    return value


@triton.jit
def _share(more: tl.tensor, less: tl.tensor) -> tl.tensor:
    """At a tie each side gets half, as from torch.maximum."""
    return tl.where(more > less, 1.0, tl.where(more == less, 0.5, 0.0))


@triton.jit
def _slopes(a: tl.tuple, b: tl.tuple, pull: tl.tensor, MEASURE: tl.constexpr, AXES: tl.constexpr) -> tl.tuple:
    """Each pair's part in the gradient of each column of `a`."""
    gap, inner, outer, shared, joined, hull = _pair(a, b, AXES)
    per_joined, per_hull = 1 / (joined + EPSILON), 1 / (hull + EPSILON)
    by_area, by_hull = -pull * shared * per_joined * per_joined, pull * 0
    if MEASURE == GIOU:
        by_area, by_hull = by_area + pull * per_hull, -pull * (joined + EPSILON) * per_hull * per_hull
    by_shared = pull * per_joined - by_area
    if MEASURE == AREA:
        by_area, by_shared = pull, pull * 0
    low, high = (), ()
    for k in tl.static_range(AXES):
        own, around = by_area * _face(a[2], k, AXES), by_hull * _face(outer, k, AXES)
        within = tl.where(gap[k] >= 0, by_shared * _face(inner, k, AXES), 0.0)
        later, sooner = _share(a[0][k], b[0][k]), _share(b[1][k], a[1][k])
        low += (-(own + within * later + around * (1 - later)),)
        high += (own + within * sooner + around * (1 - sooner),)
    return low + high


@triton.jit(do_not_specialize=["count"])
def paired(
    first: tl.tensor,
    second: tl.tensor,
    values: tl.tensor,
    count: tl.tensor,
    MEASURE: tl.constexpr,
    AXES: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """Write the values of ROWS boxes with their counterparts. The area has no `second`."""
    start = tl.program_id(0).to(tl.int64) * ROWS
    a = _box(read_boxes(first, start, count, 2 * AXES, ROWS), AXES)
    b = a if second is None else _box(read_boxes(second, start, count, 2 * AXES, ROWS), AXES)
    i = start + tl.arange(0, ROWS)
    tl.store(values + i, _value(a, b, MEASURE, AXES), mask=i < count)


@triton.jit(do_not_specialize=["step", "count"])
def paired_gradient(
    first: tl.tensor,
    second: tl.tensor,
    upstream: tl.tensor,
    step: tl.tensor,
    gradient: tl.tensor,
    count: tl.tensor,
    MEASURE: tl.constexpr,
    AXES: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    start = tl.program_id(0).to(tl.int64) * ROWS
    a = _box(read_boxes(first, start, count, 2 * AXES, ROWS), AXES)
    b = a if second is None else _box(read_boxes(second, start, count, 2 * AXES, ROWS), AXES)
    i = start + tl.arange(0, ROWS)
    pull = tl.load(upstream + i * step, mask=i < count, other=0.0)
    write_boxes(gradient, _slopes(a, b, pull, MEASURE, AXES), start, count, 2 * AXES, ROWS)


@triton.jit(do_not_specialize=["rows"])
def all_pairs(
    first: tl.tensor,
    second: tl.tensor,
    values: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    MEASURE: tl.constexpr,
    AXES: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Write one tile of values[batch, row, column]."""
    tile = tl.program_id(0).to(tl.int64)
    down, across = (rows - 1) // ROWS + 1, (columns - 1) // COLUMNS + 1
    batch = tile // across // down
    i = tile // across % down * ROWS + tl.arange(0, ROWS)[:, None]
    j = tile % across * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    value = _value(_edge(first, batch, i, rows, AXES), _edge(second, batch, j, columns, AXES), MEASURE, AXES)
    tl.store(values + (batch * rows + i) * columns + j, value, mask=(i < rows) & (j < columns))


@triton.jit(do_not_specialize=["rows", "columns"])
def all_pairs_gradient(
    first: tl.tensor,
    second: tl.tensor,
    upstream: tl.tensor,
    strides: tl.tuple,
    gradient: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    MEASURE: tl.constexpr,
    AXES: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """A program adds up the whole gradient of its rows, so the order is fixed."""
    tile, down = tl.program_id(0).to(tl.int64), (rows - 1) // ROWS + 1
    batch, i = tile // down, tile % down * ROWS + tl.arange(0, ROWS)[:, None]
    a = _edge(first, batch, i, rows, AXES)
    sums = ()
    for _ in tl.static_range(2 * AXES):
        sums += (tl.zeros((ROWS, COLUMNS), a[3].dtype),)
    start = tile * 0
    while start < columns:
        j = start + tl.arange(0, COLUMNS)[None, :]
        real = (i < rows) & (j < columns)
        pull = tl.load(upstream + batch * strides[0] + i * strides[1] + j * strides[2], mask=real, other=0.0)
        slopes, added = _slopes(a, _edge(second, batch, j, columns, AXES), pull, MEASURE, AXES), ()
        for c in tl.static_range(2 * AXES):
            added += (sums[c] + slopes[c],)
        sums = added
        start += COLUMNS
    for c in tl.static_range(2 * AXES):
        tl.store(gradient + (batch * rows + i) * 2 * AXES + c, tl.sum(sums[c], 1, keep_dims=True), mask=i < rows)
