"""The Triton kernels of IoU, GIoU and area. fastcore/_ops/box_overlap/reference.py has the maths."""

# Triton has no lists, so tuples are extended in place of them, which changes their type.

import triton
import triton.language as tl

from fastcore.kernels._box import load_boxes, store_boxes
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
def _load_tile_boxes(
    boxes: tl.tensor, batch: tl.tensor, index: tl.tensor, count: tl.tensor, AXES: tl.constexpr
) -> tl.tuple:
    """The boxes of a tile's rows or columns. Many threads read each one, so it comes from the cache."""
    columns = ()
    for c in tl.static_range(2 * AXES):
        columns += (tl.load(boxes + (batch * count + index) * 2 * AXES + c, mask=index < count, other=0.0),)
    return _box(columns, AXES)


@triton.jit
def _product_without(sides: tl.tuple, WITHOUT: tl.constexpr, AXES: tl.constexpr) -> tl.tensor:
    product = sides[(WITHOUT + 1) % AXES]
    if AXES == 3:
        product *= sides[(WITHOUT + 2) % AXES]
    return product


@triton.jit
def _product(sides: tl.tuple, AXES: tl.constexpr) -> tl.tensor:
    return _product_without(sides, AXES - 1, AXES) * sides[AXES - 1]


@triton.jit
def _pair(a: tl.tuple, b: tl.tuple, AXES: tl.constexpr) -> tl.tuple:
    signed_inner, inner, outer = (), (), ()
    for k in tl.static_range(AXES):
        signed_inner += (tl.minimum(a[1][k], b[1][k]) - tl.maximum(a[0][k], b[0][k]),)
        inner += (tl.maximum(signed_inner[k], 0.0),)
        outer += (tl.maximum(a[1][k], b[1][k]) - tl.minimum(a[0][k], b[0][k]),)
    intersection = _product(inner, AXES)
    return signed_inner, inner, outer, intersection, a[3] + b[3] - intersection, _product(outer, AXES)


@triton.jit
def _value(a: tl.tuple, b: tl.tuple, MEASURE: tl.constexpr, AXES: tl.constexpr) -> tl.tensor:
    _, _, _, intersection, union, enclosing = _pair(a, b, AXES)
    value = a[3] if MEASURE == AREA else divide(intersection, union + EPSILON)
    if MEASURE == GIOU:
        value -= divide(enclosing - union, enclosing + EPSILON)
    return value


@triton.jit
def _max_grad(more: tl.tensor, less: tl.tensor) -> tl.tensor:
    """The derivative of max(more, less) with respect to `more`. At a tie it is a half, as for torch.maximum."""
    return tl.where(more > less, 1.0, tl.where(more == less, 0.5, 0.0))


@triton.jit
def _pair_gradient(a: tl.tuple, b: tl.tuple, grad: tl.tensor, MEASURE: tl.constexpr, AXES: tl.constexpr) -> tl.tuple:
    """What each pair adds to the gradient of each coordinate of `a`."""
    signed_inner, inner, outer, intersection, union, enclosing = _pair(a, b, AXES)
    inverse_union, inverse_enclosing = 1 / (union + EPSILON), 1 / (enclosing + EPSILON)
    grad_area, grad_enclosing = -grad * intersection * inverse_union * inverse_union, grad * 0
    if MEASURE == GIOU:
        grad_area, grad_enclosing = (
            grad_area + grad * inverse_enclosing,
            -grad * (union + EPSILON) * inverse_enclosing * inverse_enclosing,
        )
    grad_intersection = grad * inverse_union - grad_area
    if MEASURE == AREA:
        grad_area, grad_intersection = grad, grad * 0
    low, high = (), ()
    for k in tl.static_range(AXES):
        via_area, via_enclosing = (
            grad_area * _product_without(a[2], k, AXES),
            grad_enclosing * _product_without(outer, k, AXES),
        )
        via_intersection = tl.where(signed_inner[k] >= 0, grad_intersection * _product_without(inner, k, AXES), 0.0)
        low_is_inner, high_is_inner = _max_grad(a[0][k], b[0][k]), _max_grad(b[1][k], a[1][k])
        low += (-(via_area + via_intersection * low_is_inner + via_enclosing * (1 - low_is_inner)),)
        high += (via_area + via_intersection * high_is_inner + via_enclosing * (1 - high_is_inner),)
    return low + high


@triton.jit(do_not_specialize=["count"])
def paired_overlap_kernel(
    first: tl.tensor,  # (count, 2 * AXES)
    second: tl.tensor,  # the same, or None for AREA
    values: tl.tensor,  # output: (count,)
    count: tl.tensor,
    MEASURE: tl.constexpr,
    AXES: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """Measure ROWS boxes of `first`, each with the box of `second` at the same index."""
    start = tl.program_id(0).to(tl.int64) * ROWS
    a = _box(load_boxes(first, start, count, 2 * AXES, ROWS), AXES)
    b = a if second is None else _box(load_boxes(second, start, count, 2 * AXES, ROWS), AXES)
    i = start + tl.arange(0, ROWS)
    tl.store(values + i, _value(a, b, MEASURE, AXES), mask=i < count)


@triton.jit(do_not_specialize=["grad_output_stride", "count"])
def paired_overlap_backward_kernel(
    first: tl.tensor,  # (count, 2 * AXES)
    second: tl.tensor,  # the same, or None for AREA
    grad_output: tl.tensor,  # (count,)
    grad_output_stride: tl.tensor,
    gradient: tl.tensor,  # output, for `first`: (count, 2 * AXES)
    count: tl.tensor,
    MEASURE: tl.constexpr,
    AXES: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    start = tl.program_id(0).to(tl.int64) * ROWS
    a = _box(load_boxes(first, start, count, 2 * AXES, ROWS), AXES)
    b = a if second is None else _box(load_boxes(second, start, count, 2 * AXES, ROWS), AXES)
    i = start + tl.arange(0, ROWS)
    grad = tl.load(grad_output + i * grad_output_stride, mask=i < count, other=0.0)
    store_boxes(gradient, _pair_gradient(a, b, grad, MEASURE, AXES), start, count, 2 * AXES, ROWS)


@triton.jit(do_not_specialize=["rows"])
def all_pairs_overlap_kernel(
    first: tl.tensor,  # (batch, rows, 2 * AXES)
    second: tl.tensor,  # (batch, columns, 2 * AXES)
    values: tl.tensor,  # output: (batch, rows, columns)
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
    value = _value(
        _load_tile_boxes(first, batch, i, rows, AXES), _load_tile_boxes(second, batch, j, columns, AXES), MEASURE, AXES
    )
    tl.store(values + (batch * rows + i) * columns + j, value, mask=(i < rows) & (j < columns))


@triton.jit(do_not_specialize=["rows", "columns"])
def all_pairs_overlap_backward_kernel(
    first: tl.tensor,  # (batch, rows, 2 * AXES)
    second: tl.tensor,  # (batch, columns, 2 * AXES)
    grad_output: tl.tensor,  # (batch, rows, columns)
    strides: tl.tuple,
    gradient: tl.tensor,  # output, for `first`: (batch, rows, 2 * AXES)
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
    a = _load_tile_boxes(first, batch, i, rows, AXES)
    sums = ()
    for _ in tl.static_range(2 * AXES):
        sums += (tl.zeros((ROWS, COLUMNS), a[3].dtype),)
    start = tile * 0
    while start < columns:
        j = start + tl.arange(0, COLUMNS)[None, :]
        valid = (i < rows) & (j < columns)
        grad = tl.load(grad_output + batch * strides[0] + i * strides[1] + j * strides[2], mask=valid, other=0.0)
        grads, added = _pair_gradient(a, _load_tile_boxes(second, batch, j, columns, AXES), grad, MEASURE, AXES), ()
        for c in tl.static_range(2 * AXES):
            added += (sums[c] + grads[c],)
        sums = added
        start += COLUMNS
    for c in tl.static_range(2 * AXES):
        tl.store(gradient + (batch * rows + i) * 2 * AXES + c, tl.sum(sums[c], 1, keep_dims=True), mask=i < rows)
