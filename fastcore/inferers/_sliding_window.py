"""MONAI's sliding-window inference, with each window weighed and added in one pass."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from monai.inferers import inferer as stock
from monai.utils import BlendMode, PytorchPadMode
from torch import Tensor

from fastcore._targets.monai.sliding_window import INFERER, SLIDING_WINDOWS
from fastcore._targets.monai.sliding_window.windows import Outputs, Predictor


def sliding_window_inference(
    inputs: Tensor,
    roi_size: Sequence[int] | int,
    sw_batch_size: int,
    predictor: Predictor,
    overlap: Sequence[float] | float = 0.25,
    mode: BlendMode | str = BlendMode.CONSTANT,
    sigma_scale: Sequence[float] | float = 0.125,
    padding_mode: PytorchPadMode | str = PytorchPadMode.CONSTANT,
    cval: float = 0.0,
    sw_device: torch.device | str | None = None,
    device: torch.device | str | None = None,
    progress: bool = False,
    roi_weight_map: Tensor | None = None,
    process_fn: Callable | None = None,
    buffer_steps: int | None = None,
    buffer_dim: int = -1,
    with_coord: bool = False,
    *args: Any,
    **kwargs: Any,
) -> Outputs:
    """MONAI's `sliding_window_inference`: runs a predictor on overlapping windows, and blends its outputs.

    Args:
        inputs: Images of shape (batch, channel, ...).
        roi_size: A window's size. An entry that is None or not positive stands for the image's size.
        sw_batch_size: How many windows the predictor gets at a time.
        predictor: Takes (window, channel, *roi_size). Returns a tensor of shape (window, class, ...), or a tuple or
            dictionary of them, at any resolution.
        overlap: The share of a window that the next one covers too, for all axes or for each.
        mode: `"constant"` weighs a window's voxels equally, and `"gaussian"` favours its centre.
        sigma_scale: The Gaussian's deviation, as a share of the window's size.
        padding_mode: How to pad an image that is smaller than a window, as in `torch.nn.functional.pad`.
        cval: The value for constant padding.
        sw_device: Where the predictor gets its windows. By default, the device of `inputs`.
        device: Where the outputs are blended and returned. By default, the device of `inputs`.
        progress: Whether to show a progress bar, which needs tqdm.
        roi_weight_map: Weights of shape `roi_size`, in place of those of `mode`.
        process_fn: Takes a batch's outputs, its windows and the weights, and returns the outputs and weights to use.
        buffer_steps: How many layers of windows to blend on `sw_device` before they move to `device`.
        buffer_dim: The spatial axis along which those layers follow each other.
        with_coord: Whether the predictor also gets each window's slices, as its second argument.
        args: Further arguments for the predictor.
        kwargs: Further keywords for the predictor. `condition`, shaped like `inputs`, is cut into windows too.

    Returns:
        The predictor's outputs for the whole images, each of shape (batch, class, ...).

    Example:
        >>> with torch.no_grad():
        ...     sliding_window_inference(torch.rand(1, 1, 40, 50), 32, 4, torch.nn.Conv2d(1, 3, 1)).shape
        torch.Size([1, 3, 40, 50])
    """
    blending = (overlap, mode, sigma_scale, padding_mode, cval, sw_device, device, progress, roi_weight_map)
    options = (*blending, process_fn, buffer_steps, buffer_dim, with_coord)
    return SLIDING_WINDOWS(inputs, roi_size, sw_batch_size, predictor, *options, *args, **kwargs)


class SlidingWindowInferer(stock.SlidingWindowInferer):
    """MONAI's `SlidingWindowInferer`: `sliding_window_inference` with its options set, for an evaluator or a loop.

    Args:
        roi_size: A window's size.
        sw_batch_size: How many windows the network gets at a time.
        overlap: The share of a window that the next one covers too.
        mode: `"constant"` or `"gaussian"` weights.
        sigma_scale: The Gaussian's deviation, as a share of the window's size.
        padding_mode: How to pad an image that is smaller than a window.
        cval: The value for constant padding.
        sw_device: Where the network gets its windows.
        device: Where the outputs are blended and returned.
        progress: Whether to show a progress bar.
        cache_roi_weight_map: Whether to compute the weights once, now.
        cpu_thresh: If `device` is None, images with more voxels than this are blended on the CPU.
        buffer_steps: How many layers of windows to blend on `sw_device` before they move to `device`.
        buffer_dim: The spatial axis along which those layers follow each other.
        with_coord: Whether the network also gets each window's slices.

    Example:
        >>> inferer = SlidingWindowInferer((32, 32), sw_batch_size=4, mode="gaussian")
        >>> with torch.no_grad():
        ...     inferer(torch.rand(1, 1, 40, 50), torch.nn.Conv2d(1, 3, 1)).shape
        torch.Size([1, 3, 40, 50])
    """

    _stock_class = stock.SlidingWindowInferer

    def __call__(self, inputs: Tensor, network: Predictor, *args: Any, **kwargs: Any) -> Outputs:
        """Run the network over the images.

        Args:
            inputs: Images of shape (batch, channel, ...).
            network: Takes (window, channel, *roi_size), and returns a tensor, or a tuple or dictionary of them.
            args: Further arguments for the network.
            kwargs: Further keywords for it. `device`, `buffer_steps` and `buffer_dim` replace the inferer's instead.

        Returns:
            The network's outputs for the whole images, each of shape (batch, class, ...).
        """
        if INFERER.reason:
            return super().__call__(inputs, network, *args, **kwargs)
        if (condition := kwargs.get("condition")) is not None and condition.shape != inputs.shape:
            raise ValueError(
                f"condition must have the shape of inputs, {tuple(inputs.shape)}; got {tuple(condition.shape)}"
            )
        device = kwargs.pop("device", self.device)
        if device is None and self.cpu_thresh is not None and inputs.shape[2:].numel() > self.cpu_thresh:
            device = "cpu"
        buffering = (kwargs.pop("buffer_steps", self.buffer_steps), kwargs.pop("buffer_dim", self.buffer_dim))
        blending = (self.overlap, self.mode, self.sigma_scale, self.padding_mode, self.cval, self.sw_device, device)
        options = (*blending, self.progress, self.roi_weight_map, None, *buffering, self.with_coord)
        return sliding_window_inference(inputs, self.roi_size, self.sw_batch_size, network, *options, *args, **kwargs)
