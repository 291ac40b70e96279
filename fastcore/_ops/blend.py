"""Blends the predictions of sliding windows into their weighted mean, with MONAI's roundings.

The windows lie on a grid, and must come in the order of nested loops over its axes, whichever axis is outermost. The
first window that covers a voxel sets its sum, and the last one divides that by the total weight. So the sums need
no clearing, no map of the weights is kept, and no pass follows the last window.

nnU-Net sums in float16, and has an entry point of its own.
"""

from __future__ import annotations

import itertools
import operator
from collections.abc import Sequence
from typing import TypeVar

import torch
from torch import Tensor

from fastcore._ops.memory import dense, in_memory, readable
from fastcore._ops.select import extension, implementation, select, threads
from fastcore._ops.volume import FLOATS

Point = Sequence[int]
_T = TypeVar("_T")
_BLOCK = 512  # voxels of a window for each of a GPU's programs


def add_windows(
    sums: Tensor, origin: Point, predictions: Tensor, weights: Tensor, starts: Sequence[Point], indices: Sequence[Point]
) -> None:
    """Weigh some windows' predictions, and add them to the sums.

    Args:
        sums: (channel, ...), contiguous. A box of the image that holds these windows.
        origin: Where that box starts in the image.
        predictions: (window, channel, *size).
        weights: Of that size, in the sums' dtype.
        starts: For each axis, where the grid's windows start, in ascending order.
        indices: For each of these windows, its place in each axis's starts.
    """
    fallback_reason = None
    if sums.dtype != torch.float32 or predictions.dtype not in FLOATS:
        fallback_reason = f"{predictions.dtype} predictions for {sums.dtype} images"
    elif weights.dim() > 3:
        fallback_reason = "more than three spatial axes"
    elif predictions.requires_grad and torch.is_grad_enabled():
        fallback_reason = "predictions that need gradients"
    backend = implementation("blend", select("blend", sums.device, fallback_reason))
    backend.add_windows(sums, origin, predictions, weights, starts, indices)


def reference_add_windows(
    sums: Tensor, origin: Point, predictions: Tensor, weights: Tensor, starts: Sequence[Point], indices: Sequence[Point]
) -> None:
    for prediction, index in zip(predictions, indices, strict=True):
        box, new, finished, overlaps = [], [], [], []
        for axis_starts, i, size, offset in zip(starts, index, weights.shape, origin, strict=True):
            start = axis_starts[i]
            gaps = [start - earlier for earlier in axis_starts[: i + 1] if start - earlier < size]
            done = axis_starts[i + 1] - start if i + 1 < len(axis_starts) else size
            box.append(slice(start - offset, start - offset + size))
            new.append(slice(size - gaps[-2] if len(gaps) > 1 else 0, None))
            finished.append(slice(done))
            overlaps.append([(slice(size - gap), slice(gap, gap + done)) for gap in gaps])
        window = sums[(slice(None), *box)]
        window[(slice(None), *new)] = 0
        window += (prediction * weights).to(prediction.dtype)  # MONAI weighs in the prediction's precision
        totals = torch.zeros_like(weights[tuple(finished)])
        for overlap in itertools.product(*overlaps):
            here, there = zip(*overlap, strict=True)
            totals[here].add_(weights[there])
        window[(slice(None), *finished)].div_(totals)


def cpu_add_windows(
    sums: Tensor, origin: Point, predictions: Tensor, weights: Tensor, starts: Sequence[Point], indices: Sequence[Point]
) -> None:
    extension().add_windows(
        sums.view(len(sums), *_three_axes(sums.shape[1:], 1)),
        _three_axes(origin, 0),
        readable(predictions).view(*predictions.shape[:2], *_three_axes(weights.shape, 1)),
        dense(weights),
        _three_axes(starts, [0]),
        [_three_axes(index, 0) for index in indices],
        threads(),
    )


def cuda_add_windows(
    sums: Tensor, origin: Point, predictions: Tensor, weights: Tensor, starts: Sequence[Point], indices: Sequence[Point]
) -> None:
    """One launch for each window, since they overlap, and no sync."""
    from fastcore._ops.launch import capturing, ceil_div, launch, on  # which import Triton
    from fastcore.kernels import _blend as kernels

    with on(sums.device):
        if capturing(sums.device):  # a replay would upload the table again, from memory that has been freed
            return reference_add_windows(sums, origin, predictions, weights, starts, indices)
    size, entries, firsts = _three_axes(weights.shape, 1), list[int](), []
    for axis_starts, length, offset in zip(_three_axes(starts, [0]), size, _three_axes(origin, 0), strict=True):
        firsts.append(len(entries) + 1)
        entries += (start - offset for start in (axis_starts[0] - length, *axis_starts, axis_starts[-1] + length))
    table = torch.tensor(entries, dtype=torch.int32, device="cpu")
    table = table.pin_memory().to(sums.device, non_blocking=True) if sums.is_cuda else table
    predictions, weights = in_memory(predictions).view(*predictions.shape[:2], *size), in_memory(weights).contiguous()
    layout = (len(sums), sums.stride(0), *_three_axes(sums.shape[1:], 1)[1:], *size, *predictions.stride()[1:])
    for prediction, index in zip(predictions, indices, strict=True):
        launch(
            kernels.blend_kernel,
            ceil_div(weights.numel(), _BLOCK),
            *(sums, prediction, weights, table, *map(operator.add, firsts, _three_axes(index, 0)), *layout),
            BLOCK=_BLOCK,
            enable_fp_fusion=False,  # MONAI rounds the product before it adds it
        )


def cuda_self_check(device: torch.device) -> None:
    ramp = torch.arange(4 * 2 * 5 * 7, dtype=torch.float32, device=device).view(4, 2, 5, 7)
    arguments = ([0, 0], ramp.sin(), ramp[0, 1].sqrt(), [[0, 2], [0, 3]], [(0, 0), (0, 1), (1, 0), (1, 1)])
    found, expected = ramp.new_empty(2, 2, 7, 10)
    cuda_add_windows(found, *arguments)
    reference_add_windows(expected, *arguments)
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def add_half_window(sums: Tensor, prediction: Tensor, weights: Tensor) -> None:
    """Weigh one window's prediction, and add it to float16 sums with nnU-Net's roundings. The caller divides.

    Args:
        sums: (channel, *size), the window's part of the image's sums.
        prediction: Of the same shape.
        weights: Of that size, in float32.
    """
    fallback_reason = None
    if prediction.dtype != torch.float32:
        fallback_reason = f"{prediction.dtype} predictions"
    elif prediction.shape != sums.shape or weights.dim() > 3:
        fallback_reason = "a prediction of another shape than its window, or with more than three spatial axes"
    backend = implementation("blend", select("blend", sums.device, fallback_reason))
    backend.add_half_window(sums, prediction.detach(), weights)


def reference_add_half_window(sums: Tensor, prediction: Tensor, weights: Tensor) -> None:
    sums += (prediction * weights).to(prediction.dtype)


cuda_add_half_window = reference_add_half_window  # nnU-Net's own code blends on a GPU


def cpu_add_half_window(sums: Tensor, prediction: Tensor, weights: Tensor) -> None:
    axes = (slice(None), *[None] * (4 - sums.dim()))
    extension().add_half_window(sums[axes], readable(prediction)[axes], dense(weights), threads())


def _three_axes(values: Sequence[_T], filler: _T) -> list[_T]:
    """The first axis stays first, since threads share it out, and the last stays last, since vectors run along it."""
    return [*values[:-1], *[filler] * (3 - len(values)), values[-1]]
