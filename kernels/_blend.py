"""Adds one window's weighted prediction to the sums. fastcore/_ops/blend.py defines the op."""

import triton
import triton.language as tl

from fastcore.kernels._common import divide, narrow, widen


@triton.jit
def _first_overlapping(start: tl.tensor, size: tl.tensor) -> tl.tensor:
    """Given a pointer to a window's start along an axis, how many earlier windows reach into that one, negated."""
    earlier = tl.full((), 0, tl.int32)
    while tl.load(start + earlier - 1) + size > tl.load(start):
        earlier -= 1
    return earlier


@triton.jit
def _total_weight(weights: tl.tensor, starts: tl.tuple, place: tl.tuple, size: tl.tuple, mask: tl.tensor) -> tl.tensor:
    """Of this window and the earlier ones at its voxels, added up in the windows' order."""
    total = tl.zeros(mask.shape, tl.float32)
    first_row, first_column = _first_overlapping(starts[1], size[1]), _first_overlapping(starts[2], size[2])
    plane = _first_overlapping(starts[0], size[0])
    while plane <= 0:
        x, row = place[0] + tl.load(starts[0]) - tl.load(starts[0] + plane), first_row
        while row <= 0:
            y, column = place[1] + tl.load(starts[1]) - tl.load(starts[1] + row), first_column
            while column <= 0:
                z = place[2] + tl.load(starts[2]) - tl.load(starts[2] + column)
                is_inside = mask & (x < size[0]) & (y < size[1]) & (z < size[2])
                total += tl.load(weights + (x * size[1] + y) * size[2] + z, is_inside, 0.0)
                column += 1
            row += 1
        plane += 1
    return total


@triton.jit(do_not_specialize=["i", "j", "k", "channels", "sums_step", "image_rows", "image_columns"])
def blend_kernel(
    sums: tl.tensor,
    prediction: tl.tensor,
    weights: tl.tensor,
    table: tl.tensor,
    i: tl.tensor,
    j: tl.tensor,
    k: tl.tensor,
    channels: tl.tensor,
    sums_step: tl.tensor,
    image_rows: tl.tensor,
    image_columns: tl.tensor,
    planes: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    channel_step: tl.tensor,
    plane_step: tl.tensor,
    row_step: tl.tensor,
    column_step: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """A program takes all channels of some voxels.

    `table` has each axis's starts within the sums, between those of two windows that would just not overlap any.
    `i`, `j` and `k` index this window's.
    """
    voxel = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    is_voxel = voxel < planes * rows * columns
    x, y, z = voxel // columns // rows, voxel // columns % rows, voxel % columns
    image_x, image_y, image_z = x + tl.load(table + i), y + tl.load(table + j), z + tl.load(table + k)
    has_sum = image_x < tl.load(table + i - 1) + planes
    has_sum |= (image_y < tl.load(table + j - 1) + rows) | (image_z < tl.load(table + k - 1) + columns)
    is_final = is_voxel & (image_x < tl.load(table + i + 1))
    is_final &= (image_y < tl.load(table + j + 1)) & (image_z < tl.load(table + k + 1))
    total = _total_weight(weights, (table + i, table + j, table + k), (x, y, z), (planes, rows, columns), is_final)
    total = tl.where(is_final, total, 1.0)
    weight = tl.load(weights + voxel, is_voxel, 0.0)

    into = sums + (image_x.to(tl.int64) * image_rows + image_y) * image_columns + image_z
    source = prediction + x.to(tl.int64) * plane_step + y.to(tl.int64) * row_step + z.to(tl.int64) * column_step
    channel = tl.full((), 0, tl.int64)
    while channel < channels:
        value = widen(tl.load(source + channel * channel_step, is_voxel, 0.0), tl.float32)
        weighted = widen(narrow(value * weight, prediction.dtype.element_ty), tl.float32)
        summed = tl.load(into + channel * sums_step, is_voxel & has_sum, 0.0) + weighted
        tl.store(into + channel * sums_step, divide(summed, total), is_voxel)
        channel += 1
