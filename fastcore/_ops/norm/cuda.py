"""The norm in kernels/_norm.py: three launches each way, and no sync."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch
import triton
from torch import Tensor

from fastcore._ops.launch import LAUNCH, on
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
        batch, channels, voxels = shape[0], shape[1], shape[2:].numel()
        tile_channels = 1 if is_contiguous else min(triton.next_power_of_2(channels), _MAX_TILE_CHANNELS)
        block = _TILE // tile_channels
        self.rows, self.blocks = batch * triton.cdiv(channels, tile_channels), triton.cdiv(voxels, block)
        self.blocks_per_program = min(triton.cdiv(self.rows * self.blocks, _TARGET_PROGRAMS), _MAX_BLOCKS_PER_PROGRAM)
        self.splits = triton.cdiv(self.blocks, self.blocks_per_program)
        self.shape = (channels, voxels)
        self.options: dict[str, Any] = {"CHANNELS": tile_channels, "BLOCK": block, **LAUNCH}
        self.group_size, self.samples = channels // groups, batch if over_batch else 1
        self.count = self.samples * self.group_size * voxels  # of the values that share statistics
        self.members = (self.samples, groups, self.group_size, self.splits)


_cached_grid = functools.lru_cache(maxsize=256)(_Grid)  # a network has few shapes, and the host must keep ahead


def _grid(input: Tensor, spec: NormSpec) -> _Grid:
    return _cached_grid(input.shape, input.is_contiguous(), spec.groups, spec.over_batch)


def measure(input: Tensor, spec: NormSpec, running: Running) -> Tensor:
    statistics = empty_statistics(input, spec)
    with on(input.device):
        if spec.fixed:
            kernels.norm_fixed_statistics_kernel[(-(-spec.groups // 128),)](
                running.mean, running.var, statistics, spec.groups, spec.eps, BLOCK=128, **LAUNCH
            )
            return statistics
        grid = _grid(input, spec)
        parts = statistics.new_empty((*input.shape[:2], grid.splits, 4))
        kernels.norm_moments_kernel[(grid.rows * grid.splits,)](
            input, parts, *grid.shape, grid.splits, grid.blocks_per_program, **grid.options
        )
        # Batch norm's running statistics are updated in the kernel. Instance norm's need a mean over the samples.
        averages = running.mean is not None and not spec.over_batch
        updated = running
        if averages:
            mean, variance = statistics.new_zeros((2, *statistics.shape[:2]))
            updated = Running(mean, variance, 1.0)
        kernels.norm_statistics_kernel[(statistics.numel() // 3,)](
            parts,
            statistics,
            updated.mean,
            updated.var,
            float(updated.momentum),
            spec.eps,
            *grid.members,
            BLOCK=128,
            **LAUNCH,
        )
    if averages:
        reference.update_running(running, mean, variance)
    return statistics


def _layer(statistics: Tensor, spec: NormSpec, parameters: Parameters, grid: _Grid) -> tuple[Any, ...]:
    """The arguments from `statistics` to `ACTIVATION`, which three kernels share."""
    slope_stride = int(parameters.slope is not None and parameters.slope.numel() > 1)
    strides = (slope_stride, 0 if spec.over_batch else spec.groups)
    return statistics, *parameters, float(spec.negative_slope), *strides, grid.group_size, spec.activation


def normalize(input: Tensor, statistics: Tensor, spec: NormSpec, parameters: Parameters) -> Tensor:
    grid, output = _grid(input, spec), torch.empty_like(input, dtype=spec.dtype)
    with on(input.device):
        kernels.norm_forward_kernel[(grid.rows * grid.blocks,)](
            input, output, *grid.shape, grid.blocks, *_layer(statistics, spec, parameters, grid), **grid.options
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
    layer = _layer(statistics, spec, parameters, grid)
    gradients: list[Tensor | None] = [None] * 4
    parts = statistics.new_empty((3, *input.shape[:2], grid.splits))
    with on(input.device):
        if not spec.fixed or any(needed[1:]):
            kernels.norm_gradient_sums_kernel[(grid.rows * grid.splits,)](
                input,
                grad_output,
                parts,
                parts.stride(0),
                *grid.shape,
                grid.splits,
                grid.blocks_per_program,
                *layer,
                **grid.options,
            )
        if needed[0]:
            means = None if spec.fixed else statistics.new_empty((*statistics.shape[:2], 2))
            if means is not None:
                kernels.norm_gradient_means_kernel[(means.numel() // 2,)](
                    parts,
                    parts.stride(0),
                    parameters.weight,
                    means,
                    float(grid.count),
                    *grid.members,
                    BLOCK=128,
                    **LAUNCH,
                )
            gradients[0] = torch.empty_like(input)
            kernels.norm_backward_kernel[(grid.rows * grid.blocks,)](
                input, grad_output, gradients[0], means, *grid.shape, grid.blocks, *layer, **grid.options
            )
    if any(needed[1:]):
        totals = parts.sum((1, 3))
        gradients[1:] = [total if is_needed else None for total, is_needed in zip(totals, needed[1:], strict=True)]
        if needed[3] and parameters.slope is not None and parameters.slope.numel() == 1:
            gradients[3] = totals[2].sum(0, keepdim=True)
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
