"""Takes torch's pooling and upsampling in the dispatcher, which drops trailing arguments that have their defaults."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fastcore._ops import pooling
from fastcore._ops.axes import Axis, why_not_images
from fastcore._ops.convolution.table import SMALL
from fastcore._ops.layouts import looks_channels_last
from fastcore._ops.select import cpu_implementation
from fastcore._targets.torch.networks.check import checked, largest
from fastcore._targets.torch.networks.state import current, takes
from fastcore._tree import as_plain_tensor

MIN_ELEMENTS = 1 << 16  # of the input or the output, whichever is larger
LARGEST_WINDOW = 8  # and the largest factor of an upsampling. A thread holds the rows that one output reads
_UNUSUAL = "its window or its factor is unusual"


def _why_not(
    input: Tensor, spatial_axes: int, output: Sequence[int] = (), is_channels_last: bool = False
) -> str | None:
    if not input.is_cpu or input.dtype != torch.float32:
        return "it is not in float32 on the CPU"
    if (
        input.dim() != spatial_axes + 2
        or not input.numel()
        or not (is_channels_last or (input.is_contiguous() and input.stride(1) > 1))
    ):
        return "its input is not a contiguous batch of images"
    shape = (*input.shape[:2], *output) if output else input.shape
    if math.prod(shape) < MIN_ELEMENTS:
        return SMALL
    return why_not_images(input.shape, shape) if cpu_implementation("pooling") else "the cpp backend is not in use"


@functools.lru_cache(maxsize=1024)
def _window(sizes: tuple[int, ...], ceil_mode: bool, *options: tuple[int, ...]) -> pooling.Window | None:
    """None if it is unusual, or wrong. torch then explains what is wrong."""
    kernel, stride, padding, dilation = (each * len(sizes) if len(each) == 1 else each for each in options)
    window = pooling.Window(kernel, stride or kernel, padding, dilation, ceil_mode)
    if any(len(each) != len(sizes) for each in window[:4]):
        return None
    for size, taps, step, pad, gap in zip(sizes, *window[:4], strict=True):
        if not (gap == 1 and 1 <= taps <= min(size, LARGEST_WINDOW) and 1 <= step <= taps and 0 <= pad <= taps // 2):
            return None
    return window


def _run(kind: str, reason: str | None, run: Callable[[], Any], stock: Callable[..., Any], input: Tensor) -> Any:
    current.call.note(kind, not reason, reason or f"{kind} op")
    if reason or not current.call.checker:
        return None if reason else run()
    return checked(current.call, run, stock, (input,), torch.float64, largest(input))


def _max_pool(
    spatial_axes: int,
    returns_indices: bool,
    input: Tensor,
    kernel: Sequence[int],
    stride: Sequence[int] = (),
    padding: Sequence[int] = (0,),
    dilation: Sequence[int] = (1,),
    ceil_mode: bool = False,
) -> Any:
    reason = _why_not(input, spatial_axes)
    window: Any = reason or _window(input.shape[2:], ceil_mode, *map(tuple, (kernel, stride, padding, dilation)))
    result = _run(
        "pooling",
        reason if window else _UNUSUAL,
        lambda: pooling.max_pool(as_plain_tensor(input), window, returns_indices),
        lambda twin: pooling.reference_max_pool(twin, window, None),
        input,
    )
    return result if result is None or returns_indices else result[0]


def _average_pool(
    spatial_axes: int,
    input: Tensor,
    kernel: Sequence[int],
    stride: Sequence[int] = (),
    padding: Sequence[int] = (0,),
    ceil_mode: bool = False,
    counts_padding: bool = True,
    divisor: int | None = None,
) -> Any:
    reason, sizes, counting = _why_not(input, spatial_axes), input.shape[2:], (counts_padding, divisor)
    window: Any = reason or _window(sizes, ceil_mode, *map(tuple, (kernel, stride, padding)), (1,))
    return _run(
        "pooling",
        reason or (None if window and divisor != 0 else _UNUSUAL),
        lambda: pooling.resample(as_plain_tensor(input), pooling.averaging_axes(sizes, window, *counting), True),
        lambda twin: getattr(torch.ops.aten, f"avg_pool{spatial_axes}d")(twin, *window[:3], ceil_mode, *counting),
        input,
    )


def _repeating(inputs: int, outputs: int, scale: float | None) -> Axis | None:
    """At other factors, torch's own kernels round the index in different ways."""
    times, rest = divmod(outputs, inputs)
    return pooling.repeating_axis(inputs, times) if not rest and scale in (None, times) else None


def _linear(align_corners: bool, inputs: int, outputs: int, scale: float | None) -> Axis | None:
    fits = scale is None or (scale >= 1 and abs(inputs * scale - outputs) < 1)
    return pooling.linear_axis(inputs, outputs, align_corners, scale) if fits else None


def _upsample(name: str, input: Tensor, size: Sequence[int], *options: Any) -> Any:
    count, is_linear = int(name[-2]), "linear" in name
    axes: list[Any] = [None]
    keeps_layout = is_linear or count == 2  # torch gives nearest upsampling in 3-D a contiguous gradient
    # torch is fast on channels-last input, but not on the gradient if the output is concatenated with another.
    is_trained = input.requires_grad and torch.is_grad_enabled() and input.dim() == count + 2
    is_channels_last = keeps_layout and is_trained and looks_channels_last(input) and 1 not in input.shape[1:]
    if (
        not (reason := _why_not(input, count, size, is_channels_last))
        and len(size) == count
        and tuple(size) != input.shape[2:]
    ):
        make = functools.partial(_linear, options[0]) if is_linear else _repeating
        along = zip(input.shape[2:], size, (*options[is_linear:], *[None] * count), strict=False)
        axes = [make(n, outputs, scale) if n <= outputs <= LARGEST_WINDOW * n else None for n, outputs, scale in along]
    return _run(
        "upsampling",
        reason or (None if all(axes) else _UNUSUAL),
        lambda: pooling.resample(as_plain_tensor(input), axes, keeps_layout=keeps_layout),
        lambda twin: getattr(torch.ops.aten, name).default(twin, size, *options),
        input,
    )


for _axes, _linear_name in ((2, "bilinear2d"), (3, "trilinear3d")):
    takes(f"max_pool{_axes}d")(functools.partial(_max_pool, _axes, False))
    takes(f"max_pool{_axes}d_with_indices")(functools.partial(_max_pool, _axes, True))
    takes(f"avg_pool{_axes}d")(functools.partial(_average_pool, _axes))
    for _name in (f"upsample_nearest{_axes}d", f"_upsample_nearest_exact{_axes}d", f"upsample_{_linear_name}"):
        takes(_name)(functools.partial(_upsample, _name))
