"""Cuts (batch, channel, voxel) tensors into the tiles of kernels/_volume.py."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from fastcore.kernels._volume import ALIGN

ELEMENTS_PER_WARP = 256  # eight elements for each thread: two 128-bit loads of fp32, or one of fp16
TARGET_WARPS = 4096  # enough to fill any current GPU; more would only add partial sums to total afterwards
MAX_CHANNELS_PER_THREAD = 16  # their partial sums take half of its registers
MAX_BLOCKS_PER_PROGRAM = 256  # bounds the rounding error of a program's fp32 sums, and keeps counts exact


class Tiling:
    """The launch grid and options for kernels that read (batch, channel, voxel) tensors.

    A row is one channel of one sample, or all of its channels if they are needed together or are stored channels-last.
    Each of the `rows` has `blocks` blocks of voxels. A reduction gives a row `splits` programs, and each of them adds
    up `blocks_per_program` blocks.
    """

    def __init__(self, classes: int, needs_all_channels: bool, *tensors: Tensor) -> None:
        batch, _, voxels = tensors[0].shape
        _, channel_stride, voxel_stride = tensors[0].stride()
        is_channels_last = channel_stride < voxel_stride
        all_channels = needs_all_channels or (classes <= 128 and is_channels_last)
        channels = 1 << (classes - 1).bit_length() if all_channels else 1
        # 32 voxels of a row fill a cache line, and 16 warps are the most that leave a thread 128 registers.
        warps = min(max(channels * 32 // ELEMENTS_PER_WARP, 4), 16)
        block = max(warps * ELEMENTS_PER_WARP // channels, 1)
        run, self.max_registers = 0, 128  # left to itself, ptxas spills to raise the occupancy
        if 1 < channels <= MAX_CHANNELS_PER_THREAD and not is_channels_last:
            # Each thread takes all the channels of `run` voxels, so that a softmax needs no exchange between threads.
            block = max(block, 32 * warps)
            run = block // (32 * warps)
            if channels * block > warps * ELEMENTS_PER_WARP:
                self.max_registers = 168  # three programs still fit a multiprocessor
        self.dense = channels == 1 and all(t.is_contiguous() for t in tensors)
        padding = ALIGN.value - 1 if self.dense and voxels % ALIGN.value else 0
        self.rows = batch * (1 if all_channels else classes)
        self.blocks = -(-(voxels + padding) // block)
        self.blocks_per_program = min(-(-self.rows * self.blocks * warps // TARGET_WARPS), MAX_BLOCKS_PER_PROGRAM)
        self.splits = -(-self.blocks // self.blocks_per_program)
        self.options: dict[str, Any] = {"DENSE": self.dense, "CHANNELS": channels, "BLOCK": block, "RUN": run}
        self.options["num_warps"] = warps

    def with_strides(self, tensor: Tensor) -> tuple[Tensor, tuple[int, ...]]:
        # Triton compiles anew for each pattern of divisibility, so strides that go unused are zeroed.
        return tensor, (0, 0, 0) if self.dense else tensor.stride()
