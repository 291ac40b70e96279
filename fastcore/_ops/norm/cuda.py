"""The norm in kernels/_norm.py: three launches each way, and no sync."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fastcore._ops.launch import ceil_div, launch
from fastcore._ops.norm import reference
from fastcore._ops.norm.spec import LEAKY, NormSpec, Parameters, Running, empty_statistics
from fastcore.kernels import _norm as kernels

_TILE = 1024  # elements: eight for each thread of four warps
_MAX_TILE_CHANNELS = 64
_TARGET_PROGRAMS = 1024  # enough to fill any current GPU
_MAX_BLOCKS_PER_PROGRAM = 32  # bounds the rounding error of a program's fp32 sums


class _Grid:
    """Cuts the input into tiles of one channel, or of several if it is channels-last, by a block of voxels.

    A kernel that sums gives each row of tiles `splits` programs. The others have one program for each tile.
    """

    def __init__(self, shape: torch.Size, is_contiguous: bool, groups: int, over_batch: bool) -> None:
        batch, channels = shape[:2]
        voxels = shape[2:].numel()
        tile_channels = 1 if is_contiguous else min(1 << (channels - 1).bit_length(), _MAX_TILE_CHANNELS)
        block = _TILE // tile_channels
        self.rows, self.blocks = batch * ceil_div(channels, tile_channels), ceil_div(voxels, block)
        self.blocks_per_program = min(ceil_div(self.rows * self.blocks, _TARGET_PROGRAMS), _MAX_BLOCKS_PER_PROGRAM)
        self.splits = ceil_div(self.blocks, self.blocks_per_program)
        self.batch, self.channels, self.shape = batch, channels, (channels, voxels)
        self.options = {"CHANNELS": tile_channels, "BLOCK": block}
        self.group_size, self.samples = channels // groups, batch if over_batch else 1
        self.count = self.samples * self.group_size * voxels  # of the values that share statistics
        self.members = (self.samples, groups, self.group_size, self.splits)
        self.statistics = batch // self.samples * groups  # how many means there are


_cached_grid = functools.lru_cache(maxsize=1024)(_Grid)


def _grid(input: Tensor, spec: NormSpec) -> _Grid:
    return _cached_grid(input.shape, input.is_contiguous(), spec.groups, spec.over_batch)


def measure(input: Tensor, spec: NormSpec, running: Running) -> Tensor:
    statistics = empty_statistics(input, spec)
    if spec.fixed:
        arguments = (running.mean, running.var, statistics, spec.groups, spec.eps)
        launch(kernels.norm_fixed_statistics_kernel, ceil_div(spec.groups, 128), *arguments, BLOCK=128)
        return statistics
    grid = _grid(input, spec)
    parts = statistics.new_empty(grid.batch * grid.channels * grid.splits * 4)
    launch(
        kernels.norm_moments_kernel,
        grid.rows * grid.splits,
        *(input, parts, *grid.shape, grid.splits, grid.blocks_per_program),
        **grid.options,
    )
    # Batch norm's running statistics are updated in the kernel. Instance norm's need a mean over the samples.
    averages = running.mean is not None and not spec.over_batch
    updated = running
    if averages:
        mean, variance = statistics.new_zeros((2, *statistics.shape[:2]))
        updated = Running(mean, variance, 1.0)
    launch(
        kernels.norm_statistics_kernel,
        grid.statistics,
        *(parts, statistics, updated.mean, updated.var, float(updated.momentum), spec.eps, *grid.members),
        BLOCK=128,
    )
    if averages:
        reference.update_running(running, mean, variance)
    return statistics


def _has_slope_per_channel(parameters: Parameters) -> bool:
    return parameters.slope is not None and parameters.slope.numel() > 1


def _layer(statistics: Tensor, spec: NormSpec, parameters: Parameters, grid: _Grid) -> tuple[Any, ...]:
    """The last arguments of the kernels that normalize."""
    strides = int(_has_slope_per_channel(parameters)), 0 if spec.over_batch else spec.groups
    return statistics, *parameters, float(spec.negative_slope), *strides, grid.group_size


def normalize(input: Tensor, statistics: Tensor, spec: NormSpec, parameters: Parameters) -> Tensor:
    grid, output = _grid(input, spec), torch.empty_like(input, dtype=spec.dtype)
    launch(
        kernels.norm_forward_kernel,
        grid.rows * grid.blocks,
        *(input, output, *grid.shape, grid.blocks, *_layer(statistics, spec, parameters, grid)),
        ACTIVATION=spec.activation,
        **grid.options,
    )
    return output


def backward(
    input: Tensor,
    statistics: Tensor,
    spec: NormSpec,
    parameters: Parameters,
    grad_output: Tensor,
    needed: Sequence[bool],
) -> list[Tensor | None]:
    grid = _grid(input, spec)
    layer, options = _layer(statistics, spec, parameters, grid), {"ACTIVATION": spec.activation, **grid.options}
    gradients: list[Tensor | None] = [None] * 4
    parts = statistics.new_empty((3, grid.batch, grid.channels, grid.splits))
    plane = grid.batch * grid.channels * grid.splits
    if not spec.fixed or any(needed[1:]):
        launch(
            kernels.norm_gradient_sums_kernel,
            grid.rows * grid.splits,
            *(input, grad_output, parts, plane, *grid.shape, grid.splits, grid.blocks_per_program, *layer),
            **options,
        )
    if needed[0]:
        means = None if spec.fixed else statistics.new_empty(2 * grid.statistics)
        if means is not None:
            arguments = (parts, plane, parameters.weight, means, float(grid.count), *grid.members)
            launch(kernels.norm_gradient_means_kernel, grid.statistics, *arguments, BLOCK=128)
        gradients[0] = torch.empty_like(input)
        launch(
            kernels.norm_backward_kernel,
            grid.rows * grid.blocks,
            *(input, grad_output, gradients[0], means, *grid.shape, grid.blocks, *layer),
            **options,
        )
    if any(needed[1:]):
        totals = parts.sum((1, 3))
        gradients[1:3] = (totals[index] if needed[1 + index] else None for index in range(2))
        if needed[3]:
            gradients[3] = totals[2] if _has_slope_per_channel(parameters) else totals[2].sum(0, keepdim=True)
    return gradients


def self_check(device: torch.device) -> None:
    with torch.inference_mode(False), torch.no_grad():
        ramp = torch.arange(4 * 37, dtype=torch.float32, device=device).view(1, 4, -1)
        input, spec = ramp.sin().requires_grad_(), NormSpec(2, False, activation=LEAKY, negative_slope=0.1)
        statistics = measure(input, spec, Running())
        torch.testing.assert_close(statistics, reference.measure(input, spec, Running()))
        arguments = (input, statistics, spec, Parameters())
        torch.testing.assert_close(normalize(*arguments), reference.normalize(*arguments))
        rest = (ramp.cos(), (True, False, False, False))
        # The check may run inside activation checkpointing, which must not see the tensors that `reference` saves.
        with torch.autograd.graph.saved_tensors_hooks(Tensor.detach, Tensor.detach):
            torch.testing.assert_close(backward(*arguments, *rest)[0], reference.backward(*arguments, *rest)[0])
