"""nnU-Net's default resampling, of images, label maps and logits."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fastcore._ops import zoom
from fastcore._ops.select import select_if_compiled
from fastcore._targets.labelling import as_label_array
from fastcore._targets.target import Reporter, Target, Unsupported
from fastcore._targets.upstream import Upstream

MODULE = "nnunetv2.preprocessing.resampling.default_resampling"
LABEL_RESIZING = Upstream("batchgenerators.augmentations.utils:resize_segmentation")


class Resampling(Target):
    part = "preprocessing"

    def name(self, /, data: Any, new_shape: Any, *args: Any, **kwargs: Any) -> str | None:
        return None if np.array_equal(np.shape(data)[1:], new_shape) else self.title

    def run(
        self,
        reporter: Reporter,
        /,
        data: Any,
        new_shape: Sequence[int],
        is_seg: bool = False,
        axis: int | None = None,
        order: int = 3,
        do_separate_z: bool = False,
        order_z: int = 0,
        dtype_out: Any = None,
    ) -> np.ndarray:
        channels = as_channels(data)
        if dtype_out is not None and dtype_out != data.dtype:
            raise Unsupported("dtype_out is not the data's dtype")
        grid = grid_for(channels, new_shape, order, order_z, do_separate_z, axis)
        is_half = channels.dtype == torch.float16
        if order not in ((0, 1) if is_seg or is_half else (0, 1, 3)):
            raise Unsupported(f"the order is {order}, for {'labels' if is_seg else data.dtype}")
        if is_half and not is_seg:
            return finite(zoom.interpolate_halves(channels, grid)).numpy()
        result = np.empty((len(data), *map(len, grid)), data.dtype)
        for channel, out in zip(channels, torch.from_numpy(result), strict=True):
            if is_seg:
                _resample_labels(channel, grid, out)
            else:
                _resample_image(channel, grid, order, axis if do_separate_z else None, out)
        return result


def as_channels(data: Any) -> Tensor:
    """A contiguous tensor of shape (channel, x, y, z) for the zoom. It shares the array's memory if it can."""
    if type(data) is not np.ndarray or data.ndim != 4 or not data.size:
        raise Unsupported("the data is not an array with channels and three axes")
    require_compiled("zoom")
    return as_tensor(data)


def as_tensor(array: np.ndarray) -> Tensor:
    return torch.from_numpy(np.require(array, requirements=["C", "ALIGNED", "WRITEABLE"]))


def require_compiled(op: str) -> None:
    if not select_if_compiled(op, torch.device("cpu")):
        raise Unsupported("the C++ extension is missing")


def grid_for(
    channels: Tensor, new_shape: Sequence[int], order: int, order_z: int, do_separate_z: bool, axis: int | None
) -> list[Tensor]:
    """With `do_separate_z`, each slice across `axis` is resized alone, and the output takes the nearest one."""
    if len(new_shape) != 3 or min(new_shape) < 1 or (do_separate_z and axis not in range(3)):
        raise Unsupported("the new shape, or the axis of the slices, is not that of a volume")
    if do_separate_z and order_z:
        raise Unsupported(f"order_z is {order_z}")
    nearest_axes = [each for each in range(3) if order == 0 or (do_separate_z and each == axis)]
    return zoom.make_grid(channels.shape[1:], [int(size) for size in new_shape], nearest_axes)


def finite(result: Tensor | None) -> Tensor:
    if result is None:
        raise Unsupported("the data has NaN or infinity")
    return result


def _resample_labels(labels: Tensor, grid: list[Tensor], out: Tensor) -> None:
    if LABEL_RESIZING.reason:
        raise Unsupported(LABEL_RESIZING.reason)
    out.copy_(zoom.vote(torch.from_numpy(as_label_array(labels)), grid))


def _resample_image(image: Tensor, grid: list[Tensor], order: int, slice_axis: int | None, out: Tensor) -> None:
    """The result is clipped to the range of its source: the whole image, or one slice."""
    if not image.is_floating_point():
        raise Unsupported("the image has an integer dtype")
    axes = [axis for axis in range(3) if axis != slice_axis]
    bounds = torch.stack([image.amin(axes, keepdim=True), image.amax(axes, keepdim=True)])
    finite(bounds if bounds.isfinite().all() else None)
    if slice_axis is not None:
        bounds = bounds.index_select(1 + int(slice_axis), grid[slice_axis].long())
    zoom.interpolate(image, grid, axes if order == 3 else (), out)
    out.clamp_(*bounds)


Resampling(f"{MODULE}:resample_data_or_seg")
