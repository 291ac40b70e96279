"""Linear sampling of a batch of 2D or 3D images, at the points of a grid or along a displacement field.

torch's kernel gives each sample one thread, and in 3D has no vector code.
"""

from __future__ import annotations

import functools
import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastcore._ops.buffers import new_empty
from fastcore._ops.memory import dense, kernel_gradient, readable, recomputed_gradients
from fastcore._ops.select import extension, implementation, select, threads


class Sampling(NamedTuple):
    is_displacement: bool  # in voxels, as (sample, axis, ...). Otherwise the grid is that of `F.grid_sample`
    clamps: bool  # a point outside takes the border's value, and not zero
    aligns_corners: bool = True  # always, for a displacement


def grid_sample(image: Tensor, grid: Tensor, how: Sampling) -> Tensor | None:
    """For plain float32 tensors in eager mode. None if C++ meets a value that is not finite."""
    return implementation("grid_sample", select("grid_sample", image.device)).sample(image, grid, how)


def fits_kernel(shape: torch.Size) -> bool:
    """Whether C++ takes images of this shape."""
    sizes = shape[2:]
    return len(sizes) in (2, 3) and min(sizes) > 1 and max(sizes) <= 1 << 20 and math.prod(sizes) < 1 << 31


def reference_sample(image: Tensor, grid: Tensor, how: Sampling) -> Tensor:
    if how.is_displacement:
        sizes = image.shape[2:]
        voxels = torch.meshgrid(*(torch.arange(size, device=grid.device) for size in sizes), indexing="ij")
        scaled = [(voxels[axis] + grid[:, axis]) * 2 / (size - 1) - 1 for axis, size in enumerate(sizes)]
        grid = torch.stack(scaled[::-1], -1)
    return torch.nn.functional.grid_sample(
        image, grid, padding_mode="border" if how.clamps else "zeros", align_corners=how.aligns_corners
    )


def cpu_sample(image: Tensor, grid: Tensor, how: Sampling) -> Tensor | None:
    output = new_empty(image, image.shape if how.is_displacement else (*image.shape[:2], *grid.shape[1:-1]))
    with torch.no_grad():
        if not extension().grid_sample(dense(image), _by_axis(readable(grid), how), *how, output, threads()):
            return None
    if not (torch.is_grad_enabled() and (image.requires_grad or grid.requires_grad)):
        return output
    # A program may overwrite a displacement before the backward pass, but torch forbids that of an image or a grid.
    return _Sampled.apply(image, grid.clone() if how.is_displacement and grid is not image else grid, (output, how))


class _Sampled(torch.autograd.Function):
    """Adds an output to the graph. It saves what torch's node does, so a checkpoint may recompute with either."""

    @staticmethod
    def forward(ctx: Any, image: Tensor, grid: Tensor, rest: tuple[Tensor, Sampling]) -> Tensor:
        output, ctx.how = rest
        ctx.warps_itself = grid is image and ctx.how.is_displacement  # as when a velocity field is integrated
        ctx.save_for_backward(grid, image)
        return output

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        (grid, image), needed, how = ctx.saved_tensors, ctx.needs_input_grad[:2], ctx.how
        if (plain := kernel_gradient(upstream)) is not None:
            of_image = new_empty(image, image.shape) if needed[0] else None
            of_grid = new_empty(grid, grid.shape) if needed[1] and not ctx.warps_itself else None
            written = of_image if ctx.warps_itself else of_grid
            inputs = dense(image), _by_axis(readable(grid), how), *how, dense(plain)
            outputs = of_image, None if written is None else _by_axis(written, how)
            if extension().grid_sample_gradients(*inputs, *outputs, threads()):
                return of_image, of_grid, None
        definition = functools.partial(reference_sample, how=how)
        return *recomputed_gradients(definition, (image, grid), needed, upstream), None


def _by_axis(grid: Tensor, how: Sampling) -> Tensor:
    """As (sample, axis, point): a view, unless the points have no single stride."""
    return grid.flatten(2) if how.is_displacement else grid.flatten(1, -2).transpose(1, 2)
