"""For rules that look at an image's voxels, or write them: its statistics, and its values on any device."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fastcore._lazy import executor
from fastcore._lazy.image import LazyImage
from fastcore._lazy.stages import Reduce
from fastcore._ops.gather.spec import Instruction


def upload(array: np.ndarray, device: torch.device) -> Tensor:
    """Without waiting for a GPU. On a CPU, the tensor shares the array's memory."""
    tensor = torch.from_numpy(array)
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor.to(device)


def writable_values(image: LazyImage) -> Tensor:
    """Start the image again from a new contiguous tensor of its dtype, and return that for the caller to change."""
    values = executor.allocate((1, *image.shape), image.dtype, image.device)
    executor.write_batch([image], values)
    image.start_pass(values := values[0])
    return values


class Statistics:
    """Of each channel, or of all together. Each is a 1-D NumPy array in the image's dtype, float32 or float64."""

    def __init__(self, table: np.ndarray, dtype: torch.dtype, channel_wise: bool) -> None:
        self._dtype = np.float32 if dtype == torch.float32 else np.float64
        count, low, high, mean, squares = table.T
        if not channel_wise and len(table) > 1:
            total = count.sum()[None]
            overall = (count * mean).sum() / np.where(total > 0, total, 1.0)
            squares = (squares + count * (mean - overall) ** 2).sum()[None]
            count, low, high, mean = total, low.min()[None], high.max()[None], overall
        self.count, self.minimum, self.maximum = count, self._rounded(low), self._rounded(high)
        # Rounding must not give a constant image a deviation, by which it would then be divided.
        self.is_constant = low == high
        self._low, self._mean, self._squares = low, mean, squares

    @property
    def mean(self) -> Any:
        return self._rounded(np.where(self.is_constant, self._low, self._mean))

    def deviation(self, correction: int = 0) -> Any:
        """As `torch.std`. It is NaN where no voxel was counted."""
        squares = np.where(self.is_constant, self._squares * 0, self._squares)
        return self._rounded((squares / (self.count - correction)) ** 0.5)

    def _rounded(self, values: Any) -> Any:
        return np.asarray(values, dtype=self._dtype)


def measure(
    image: LazyImage,
    derive: Callable[[Statistics], Sequence[Instruction]],
    channel_wise: Any = None,
    nonzero: Any = None,
) -> Reduce:
    """For `image.apply`: what `derive` makes of the image's statistics, or of those of its nonzero voxels.

    It waits for a GPU, as MONAI's transforms do: deriving there would launch some twenty kernels for each image.
    MONAI asks only whether a flag is truthy, and configuration files often give one as text.
    """
    dtype = image.dtype

    def from_table(table: Tensor) -> Sequence[Instruction]:
        with np.errstate(all="ignore"):  # torch does not warn of infinities either
            return derive(Statistics(table.numpy(force=True), dtype, channel_wise))

    return image.reduce(from_table, bool(nonzero))


def numpy_on_cpu(tensor: Tensor) -> Any:
    """The same memory, for the library whose small ops cost least there."""
    return tensor.numpy() if tensor.is_cpu else tensor
