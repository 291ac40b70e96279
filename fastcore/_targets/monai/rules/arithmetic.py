"""What the intensity rules share: torch's rules for dtypes, and an image's statistics."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, cast

import numpy as np
import torch
from monai.transforms import MapTransform
from monai.utils import get_equivalent_dtype
from torch import Tensor

from fastcore._lazy import executor
from fastcore._lazy.image import LazyImage
from fastcore._lazy.stages import Reduce
from fastcore._ops.gather.spec import OUTPUTS, Instruction, Plan, needs_float64
from fastcore._targets.monai.rules.registry import Images, UnsupportedSample, draw_firing

FULL_FLOATS = (torch.float32, torch.float64)
SMALL_INTEGERS = (torch.uint8, torch.int8, torch.int16)
FLOAT32_INTEGERS = 2**24  # float32 holds every integer up to here

_NUMBERS = (float, int, np.floating, np.integer)


def array_transform(transform: Any, attribute: str) -> Any:
    """The transform itself or, for a dictionary transform, the one to which it hands each image."""
    return getattr(transform, attribute) if isinstance(transform, MapTransform) else transform


def draw_both(transform: Any, inner: Any, data: Any = None) -> bool:
    """Draw for a random transform and then for its `array_transform`, and return whether they fire."""
    return (inner is transform or draw_firing(transform)) and draw_firing(inner, data)


def is_number(value: Any) -> bool:
    return isinstance(value, _NUMBERS) and type(value) is not bool


def unsupported_numbers(*values: Any) -> str | None:
    return None if all(value is None or is_number(value) for value in values) else "an option is not a plain number"


@functools.cache
def torch_dtype(dtype: Any) -> torch.dtype | None:
    """A transform's `dtype` option, as torch's."""
    return cast("torch.dtype | None", get_equivalent_dtype(dtype, Tensor))


def unsupported_dtype(dtype: Any) -> str | None:
    try:
        return None if dtype is None or torch_dtype(dtype) in OUTPUTS else f"its dtype is {dtype}"
    except (TypeError, ValueError):
        return f"its dtype is {dtype}"


def require_dtype(dtype: torch.dtype, supported: Sequence[torch.dtype]) -> None:
    if dtype not in supported:
        raise UnsupportedSample(f"it would compute in {dtype}")


def require_channels_of_first(images: Images) -> None:
    """For a transform that draws a number for each channel of its first key."""
    first, *others = images.values()
    if any(image.channels > first.channels for image in others):
        raise UnsupportedSample("a key has more channels than the first")


@functools.lru_cache(256)
def stored_as(value: float, dtype: torch.dtype) -> float:
    """What a voxel of that dtype holds once it is set to `value`."""
    if dtype.is_floating_point:
        fits = not torch.finfo(dtype).max < abs(value) < np.inf
    else:
        low, high = (0, 1) if dtype == torch.bool else (torch.iinfo(dtype).min, torch.iinfo(dtype).max)
        fits = max(low, -FLOAT32_INTEGERS) <= value <= min(high, FLOAT32_INTEGERS)
    if not fits:
        raise UnsupportedSample(f"{value} is out of range for {dtype}")
    return float(torch.tensor(float(value), dtype=torch.float64).to(dtype))


def compute_in(image: LazyImage, dtype: torch.dtype) -> None:
    """Cast the image, so that the instructions that follow round to that dtype."""
    image.cast(dtype)
    # A pass has one precision. With more than the image has, a voxel could fall below the image's rounded minimum.
    if dtype != torch.float64 and needs_float64(cast(Plan, image), None):
        image.close_pass()


def promote(image: LazyImage) -> None:
    """Give the image the dtype of its sum with a Python float."""
    compute_in(image, image.dtype if image.dtype.is_floating_point else torch.get_default_dtype())


def operand(value: Any) -> Any:
    """A number, or a list with one for each channel, as an instruction takes it."""
    return np.array(value, np.float64) if type(value) is list else float(value)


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
    """Of each channel, or of all together. Each is a 1-D array in the image's dtype, which must be in `FULL_FLOATS`.

    The arrays are NumPy's on a CPU, where small torch ops are slow, and torch's on a GPU, so that nothing waits for it.
    """

    def __init__(self, table: Any, dtype: torch.dtype, channel_wise: bool) -> None:
        library: Any = torch if isinstance(table, Tensor) else np
        self.where, self._library = library.where, library
        self._dtype = library.float32 if dtype == torch.float32 else library.float64
        count, low, high, mean, squares = table.T
        if not channel_wise and len(table) > 1:
            total = count.sum()[None]
            overall = (count * mean).sum() / self.where(total > 0, total, 1.0)
            squares = (squares + count * (mean - overall) ** 2).sum()[None]
            count, low, high, mean = total, low.min()[None], high.max()[None], overall
        self.count, self.minimum, self.maximum = count, self._rounded(low), self._rounded(high)
        # Rounding must not give a constant image a deviation, by which it would then be divided.
        self.is_constant = low == high
        self.mean = self._rounded(self.where(self.is_constant, low, mean))
        self._squares = self.where(self.is_constant, squares * 0, squares)

    def deviation(self, correction: int = 0) -> Any:
        """As `torch.std`. It is NaN where no voxel was counted."""
        return self._rounded((self._squares / (self.count - correction)) ** 0.5)

    def _rounded(self, values: Any) -> Any:
        return self._library.asarray(values, dtype=self._dtype)


def measure(
    image: LazyImage,
    derive: Callable[[Statistics], Sequence[Instruction]],
    channel_wise: bool = False,
    nonzero: bool = False,
) -> Reduce:
    """For `image.apply`: what `derive` makes of the image's statistics, or of those of its nonzero voxels."""
    dtype = image.dtype

    def from_table(table: Tensor) -> Sequence[Instruction]:
        with np.errstate(all="ignore"):  # torch does not warn of infinities either
            return derive(Statistics(numpy_on_cpu(table), dtype, channel_wise))

    return image.reduce(from_table, nonzero)


def numpy_on_cpu(tensor: Tensor) -> Any:
    """The same memory, for the library whose small ops cost least there."""
    return tensor.numpy() if tensor.is_cpu else tensor
