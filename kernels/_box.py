"""Device functions that load and store contiguous boxes of 4 or 6 numbers, 128 bits at a time.

A quad is four consecutive numbers, and a run is the fewest boxes that fill whole quads: one 2D box is one quad, and two
3D boxes are three.
"""

# Triton has no lists, so tuples are extended in place of them, which changes their type.

import triton
import triton.language as tl


@triton.jit
def _quads(first: tl.tensor, count: tl.tensor, QUAD: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr) -> tuple:
    """The offsets of quad number QUAD in each run, and a mask of those inside the tensor."""
    RUN: tl.constexpr = 4 if WIDTH == 4 else 12
    offsets = first * WIDTH + tl.arange(0, ROWS * WIDTH // RUN)[:, None] * RUN + 4 * QUAD + tl.arange(0, 4)[None, :]
    return offsets, offsets < tl.cast(count, tl.int64) * WIDTH


@triton.jit
def load_boxes(boxes: tl.tensor, first: tl.tensor, count: tl.tensor, WIDTH: tl.constexpr, ROWS: tl.constexpr) -> tuple:
    """Each column of the ROWS boxes from `first` on, with zeros past `count`."""
    numbers = ()
    for quad in tl.static_range(1 if WIDTH == 4 else 3):
        offsets, inside = _quads(first, count, quad, WIDTH, ROWS)
        is_full = first + ROWS <= count  # a mask that may end within a quad would make the loads narrow
        values = tl.load(boxes + offsets) if is_full else tl.load(boxes + offsets, mask=inside, other=0.0)
        even, odd = tl.split(tl.reshape(values, (values.shape[0], 2, 2)))
        x0, x2 = tl.split(even)
        x1, x3 = tl.split(odd)
        numbers += (x0, x1, x2, x3)
    columns = ()
    for c in tl.static_range(WIDTH):
        columns += (numbers[c] if WIDTH == 4 else tl.interleave(numbers[c], numbers[6 + c]),)
    return columns


@triton.jit
def store_boxes(
    boxes: tl.tensor, columns: tl.tuple, first: tl.tensor, count: tl.tensor, WIDTH: tl.constexpr, ROWS: tl.constexpr
) -> None:
    if WIDTH == 4:
        x = columns
    else:
        x, later = (), ()
        for c in tl.static_range(WIDTH):
            even, odd = tl.split(tl.reshape(columns[c], (ROWS // 2, 2)))
            x, later = x + (even,), later + (odd,)  # noqa: RUF005 (Triton cannot unpack into a tuple)
        x += later
    for quad in tl.static_range(1 if WIDTH == 4 else 3):
        offsets, inside = _quads(first, count, quad, WIDTH, ROWS)
        pairs = tl.join(tl.join(x[4 * quad], x[4 * quad + 2]), tl.join(x[4 * quad + 1], x[4 * quad + 3]))
        if first + ROWS <= count:
            tl.store(boxes + offsets, tl.reshape(pairs, offsets.shape))
        else:
            tl.store(boxes + offsets, tl.reshape(pairs, offsets.shape), mask=inside)
