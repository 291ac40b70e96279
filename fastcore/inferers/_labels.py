"""Sliding-window inference that keeps the labels, and never all the logits."""

from __future__ import annotations

import functools
import math
import warnings
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

import torch
from monai.data import MetaTensor
from monai.utils import BlendMode, PytorchPadMode, convert_to_dst_type
from torch import Tensor

from fastcore._ops import channels
from fastcore._ops.volume import plain
from fastcore._targets.monai.sliding_window import SLIDING_WINDOWS
from fastcore._targets.monai.sliding_window.stitching import LabelStitcher, add_outputs, output_grids
from fastcore._targets.monai.sliding_window.windows import Grid, Outputs, Predictor, WindowPredictor, pack, unpack

# A slab along the first axis keeps MONAI's order of additions, and so its roundings. Another axis is chosen only if
# that slab has more than this many voxels, and the other's is at most this share of it.
SMALL_SLAB_VOXELS = 2**20
WORTHWHILE_SHARE = 2 / 3


@torch.no_grad()
def sliding_window_labels(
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
    threshold: float | None = None,
    sigmoid: bool = False,
    **kwargs: Any,
) -> Outputs:
    """The argmax of `sliding_window_inference`, holding logits only for a slab that is one window thick.

    Args:
        inputs: Images of shape (batch, channel, ...).
        roi_size: A window's size. An entry that is None or not positive stands for the image's size.
        sw_batch_size: How many windows the predictor gets at a time.
        predictor: Takes (window, channel, *roi_size). Returns a tensor of shape (window, class, ...), or a tuple or
            dictionary of them, at any resolution. It runs without gradients.
        overlap: The share of a window that the next one covers too, for all axes or for each.
        mode: `"constant"` weighs a window's voxels equally, and `"gaussian"` favours its centre.
        sigma_scale: The Gaussian's deviation, as a share of the window's size.
        padding_mode: How to pad an image that is smaller than a window, as in `torch.nn.functional.pad`.
        cval: The value for constant padding.
        sw_device: Where the predictor gets its windows. By default, the device of `inputs`.
        device: Where the slab and the labels are kept. By default, the device of `inputs`.
        progress: Whether to show a progress bar, which needs tqdm.
        roi_weight_map: Weights of shape `roi_size`, in place of those of `mode`.
        process_fn: As in `sliding_window_inference`. With it MONAI's code runs, which holds all the logits.
        buffer_steps: Has an effect only with `process_fn`.
        buffer_dim: Has an effect only with `process_fn`.
        with_coord: Whether the predictor also gets each window's slices, as its second argument.
        args: Further arguments for the predictor.
        threshold: Gives a mask for each channel, in place of the argmax: 1 where the blended output reaches this.
        sigmoid: Whether a sigmoid comes between the blending and the threshold, which is then 0.5 by default.
        kwargs: Further keywords for the predictor. `condition`, shaped like `inputs`, is cut into windows too.

    Returns:
        For each output, labels of shape (batch, 1, ...): uint8 for up to 256 classes, and int16 or int32 for more.
        With `threshold` or `sigmoid`, uint8 masks of shape (batch, class, ...). They have the metadata of `inputs`.

    Example:
        >>> labels = sliding_window_labels(torch.rand(1, 1, 40, 50), 32, 4, torch.nn.Conv2d(1, 3, 1))
        >>> labels.shape, labels.dtype
        (torch.Size([1, 1, 40, 50]), torch.uint8)
    """
    call = SimpleNamespace(**locals())
    images = plain(inputs, "inputs")
    grid = Grid(images, roi_size, overlap, sw_batch_size)
    if sigmoid and threshold is not None and not 0 <= threshold <= 1:
        raise ValueError(f"after a sigmoid, threshold is a probability and must be from 0 to 1; got {threshold}")
    is_argmax = threshold is None and not sigmoid
    level = 0.5 if threshold is None else threshold
    decide: Callable[[Tensor], Tensor] = channels.argmax if is_argmax else functools.partial(_masks, level, sigmoid)

    if process_fn:
        blending = (overlap, mode, sigma_scale, padding_mode, cval, sw_device, device, progress, roi_weight_map)
        options = (*blending, process_fn, buffer_steps, buffer_dim, with_coord)
        keys, outputs = unpack(
            SLIDING_WINDOWS.stock(images, roi_size, sw_batch_size, predictor, *options, *args, **kwargs)
        )
        classes = [output.shape[1] for output in outputs]
        labels = [torch.stack([decide(image) for image in output]) for output in outputs]
    else:
        predict, axis = WindowPredictor(call, grid), _slab_axis(grid)
        stitchers: list[LabelStitcher] = []
        for windows in predict.batches(axis):
            keys, outputs = unpack(predict(windows))
            if not stitchers:
                grids = output_grids(grid, outputs, predict.weights, torch.device(device or images.device))
                stitchers = [LabelStitcher(each, axis, decide) for each in grids]
            add_outputs(stitchers, outputs, windows)
            del outputs  # before the predictor makes the next
        classes = [stitcher.grid.channels for stitcher in stitchers]
        labels = [stitcher.result() for stitcher in stitchers]

    if is_argmax and 1 in classes:
        warnings.warn(
            "the predictor returns one channel, whose argmax is 0 everywhere; for a mask, pass sigmoid=True",
            stacklevel=3,
        )
    if isinstance(inputs, MetaTensor):
        labels = [convert_to_dst_type(each, inputs, each.dtype, device=each.device)[0] for each in labels]
    return pack(keys, labels)


def _slab_axis(grid: Grid) -> int:
    """The spatial axis along which the slab moves."""
    voxels = math.prod(grid.padded_size)
    slabs = [voxels // size * roi for size, roi in zip(grid.padded_size, grid.roi_size, strict=True)]
    saves_much = slabs[0] > SMALL_SLAB_VOXELS and min(slabs) <= WORTHWHILE_SHARE * slabs[0]
    return slabs.index(min(slabs)) if saves_much else 0


def _masks(threshold: float, sigmoid: bool, values: Tensor) -> Tensor:
    masks = torch.empty_like(values, dtype=torch.bool)
    for channel, mask in zip(values, masks, strict=True):  # one at a time, so that no temporary is as large as the slab
        torch.ge(channel.float().sigmoid() if sigmoid else channel, threshold, out=mask)
    return masks.view(torch.uint8)
