"""Lays MONAI's grid of windows over a batch of images, and runs the predictor on them."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from monai.data.utils import compute_importance_map
from monai.utils import (
    PytorchPadMode,
    convert_to_tensor,
    ensure_tuple,
    ensure_tuple_rep,
    fall_back_tuple,
    look_up_option,
    optional_import,
)
from torch import Tensor
from torch.nn import functional

Prediction = Tensor | Sequence[Tensor] | dict[Any, Tensor]
Predictor = Callable[..., Prediction]
Outputs = Tensor | tuple[Tensor, ...] | dict[Any, Tensor]


class Window(NamedTuple):
    image: int  # within the batch
    place: tuple[int, ...]  # for each axis, an index into the grid's starts


class Grid:
    """Where the windows lie in an image, once that is padded to a window's size."""

    def __init__(
        self, inputs: Tensor, roi_size: Sequence[int] | int, overlap: Sequence[float] | float, sw_batch_size: int
    ) -> None:
        axes = inputs.dim() - 2
        if axes < 1 or (isinstance(roi_size, Sequence) and len(roi_size) != axes):
            raise ValueError(
                f"inputs must have the shape (batch, channel, ...), with a spatial axis for each of roi_size="
                f"{roi_size}; got {tuple(inputs.shape)}. Add the batch or channel axis, or move the channels first"
            )
        if not inputs.numel():
            raise ValueError(f"inputs must have no empty axis; got the shape {tuple(inputs.shape)}")
        if not (inputs.is_floating_point() or inputs.is_complex()):
            raise TypeError(f"windows are blended in the dtype of inputs, which is {inputs.dtype}; use inputs.float()")
        if sw_batch_size < 1:
            raise ValueError(f"sw_batch_size must be at least 1; got {sw_batch_size}")
        overlaps = ensure_tuple_rep(overlap, axes)
        if not all(0 <= share < 1 for share in overlaps):
            raise ValueError(f"overlap must be at least 0 and below 1; got {overlap}")
        self.images, self.sw_batch_size = len(inputs), sw_batch_size
        self.image_size = tuple(inputs.shape[2:])
        self.roi_size = tuple(map(int, fall_back_tuple(roi_size, self.image_size)))
        self.padded_size = tuple(map(max, self.image_size, self.roi_size))
        self.padding_before = [
            (padded - size) // 2 for padded, size in zip(self.padded_size, self.image_size, strict=True)
        ]
        self.starts = [
            [*range(0, size - roi, max(int(roi * (1 - share)), 1)), size - roi]
            for size, roi, share in zip(self.padded_size, self.roi_size, overlaps, strict=True)
        ]

    def pad(self, images: Tensor, mode: PytorchPadMode | str, value: float) -> Tensor:
        if self.padded_size == self.image_size:
            return images
        widths: list[int] = []
        for padded, size, before in zip(self.padded_size, self.image_size, self.padding_before, strict=True):
            widths[:0] = before, padded - size - before
        return functional.pad(images, widths, look_up_option(mode, PytorchPadMode), value)

    def slices(self, window: Window) -> list[slice]:
        """The window's place in the padded batch."""
        spans = zip(self.starts, window.place, self.roi_size, strict=True)
        spatial = [slice(starts[i], starts[i] + size) for starts, i, size in spans]
        return [slice(window.image, window.image + 1), slice(None), *spatial]


class WindowPredictor:
    """Calls the predictor on a batch of windows, with the arguments that MONAI gives it.

    `call` has the arguments of `sliding_window_inference` as its attributes.
    """

    def __init__(self, call: Any, grid: Grid) -> None:
        self.call, self.grid, self.device = call, grid, call.sw_device or call.inputs.device
        self.weights = self._weights()
        self.inputs = grid.pad(convert_to_tensor(call.inputs), call.padding_mode, call.cval)
        self.kwargs = dict(call.kwargs)
        condition = self.kwargs.pop("condition", None)
        self.condition = None if condition is None else grid.pad(condition, call.padding_mode, call.cval)

    def _weights(self) -> Tensor:
        """The weight of each voxel of a window."""
        call, size = self.call, self.grid.roi_size
        if call.roi_weight_map is None:
            return compute_importance_map(size, call.mode, call.sigma_scale, self.device, call.inputs.dtype)
        weights = convert_to_tensor(call.roi_weight_map, call.inputs.dtype, self.device)
        try:
            return weights.expand(1, 1, *size)[0, 0]
        except RuntimeError:
            raise ValueError(
                f"roi_weight_map must have the window's shape, {size}; got {tuple(weights.shape)}"
            ) from None

    def batches(self, outer_axis: int = 0) -> Iterable[list[Window]]:
        """All windows, `sw_batch_size` at a time. With the first axis outermost, the order is MONAI's."""
        grid, size = self.grid, self.grid.sw_batch_size
        indices = itertools.product(*(range(len(starts)) for starts in grid.starts))
        ordered = sorted(indices, key=lambda index: index[outer_axis])
        windows = [Window(image, index) for image in range(grid.images) for index in ordered]
        batches = [windows[first : first + size] for first in range(0, len(windows), size)]
        return optional_import("tqdm", name="tqdm")[0](batches) if self.call.progress else batches

    def __call__(self, windows: list[Window]) -> Prediction:
        coordinates = [self.grid.slices(window) for window in windows]
        kwargs = self.kwargs
        if self.condition is not None:
            kwargs = kwargs | {"condition": self._cut(self.condition, coordinates)}
        args = (coordinates, *self.call.args) if self.call.with_coord else self.call.args
        return self.call.predictor(self._cut(self.inputs, coordinates), *args, **kwargs)

    def replaying(self, windows: list[Window], prediction: Prediction) -> Predictor:
        """A predictor for MONAI's code that has answered the first batch, which batch norm must not see twice."""
        pending, window = [prediction], self.inputs[tuple(self.grid.slices(windows[0]))].detach()

        def predict(batch: Tensor, /, *args: Any, **kwargs: Any) -> Prediction:
            if not pending:
                return self.call.predictor(batch, *args, **kwargs)
            if self.grid.sw_batch_size == 1 and batch.data_ptr() != window.data_ptr():
                batch.copy_(window)  # MONAI's copy of the images lacks what the predictor wrote into ours
            return pending.pop()

        return predict

    def _cut(self, images: Tensor, coordinates: list[list[slice]]) -> Tensor:
        patches = [images[tuple(slices)] for slices in coordinates]
        # MONAI copies the windows unless sw_batch_size is 1, which matters to a predictor that writes to its input.
        return (torch.cat(patches) if self.grid.sw_batch_size > 1 else patches[0]).to(self.device)


def unpack(prediction: Prediction) -> tuple[list[Any] | None, tuple[Tensor, ...]]:
    """The sorted keys, if the prediction is a dictionary, and its outputs."""
    if isinstance(prediction, Mapping):
        keys = sorted(prediction)
        return keys, tuple(prediction[key] for key in keys)
    return None, (prediction,) if isinstance(prediction, Tensor) else ensure_tuple(prediction)


def pack(keys: list[Any] | None, outputs: list[Tensor]) -> Outputs:
    if keys is not None:
        return dict(zip(keys, outputs, strict=True))
    return outputs[0] if len(outputs) == 1 else tuple(outputs)
