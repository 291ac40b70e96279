"""Cuts (batch, channel, voxel) tensors into the tiles of kernels/_volume.py."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from fastcore._ops.launch import LAUNCH
from fastcore.kernels._volume import ALIGN

PER_WARP = 256  # eight elements for each thread: two 128-bit loads of fp32, or one of fp16
WARPS = 4096  # in a reduction: enough to fill any current GPU; more would only lengthen the finishing step
MOST_BLOCKS = 256  # per program, which bounds the rounding error of its fp32 sums and keeps counts exact


class Tiling:
    def __init__(self, classes: int, coupled: bool, *tensors: Tensor) -> None:
        """`coupled` says that a voxel's channels share work. With channels last they share cache lines."""
        batch, _, voxels = tensors[0].shape
        together = coupled or (classes <= 128 and tensors[0].stride(1) < tensors[0].stride(2))
        channels = 1 << (classes - 1).bit_length() if together else 1
        # 32 voxels of a row fill a cache line, and 16 warps are the most that leave a thread 128 registers.
        warps = min(max(channels * 32 // PER_WARP, 4), 16)
        block = max(warps * PER_WARP // channels, 1)
        self.dense = channels == 1 and all(t.is_contiguous() for t in tensors)
        lead = ALIGN.value - 1 if self.dense and voxels % ALIGN.value else 0
        self.rows = batch * (1 if together else classes)
        self.blocks = -(-(voxels + lead) // block)
        self.each = min(-(-self.rows * self.blocks * warps // WARPS), MOST_BLOCKS)
        self.splits = -(-self.blocks // self.each)
        self.options: dict[str, Any] = {"DENSE": self.dense, "CHANNELS": channels, "BLOCK": block}
        self.options |= {"num_warps": warps, **LAUNCH}

    def of(self, tensor: Tensor) -> tuple[Tensor, tuple[int, ...]]:
        # Triton compiles anew for each pattern of divisibility, so strides that go unused are zeroed.
        return tensor, (0, 0, 0) if self.dense else tensor.stride()
