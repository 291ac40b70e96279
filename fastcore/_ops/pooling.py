"""Max pooling, average pooling and upsampling of float32 images on the CPU.

torch's kernels for contiguous images take one voxel at a time. Average pooling and upsampling are both a sparse matrix
along each axis, so they are one op, `resample`, whose gradient is the same op with the matrices transposed.
"""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from fastcore._compat.tracing import is_plain_eager
from fastcore._ops.axes import Axis, three_compiled, windows
from fastcore._ops.buffers import new_batch, new_empty
from fastcore._ops.layouts import looks_channels_last, planar_or_interleaved
from fastcore._ops.memory import dense
from fastcore._ops.select import extension, implementation, select, threads
from fastcore._tree import as_plain_tensor


class Window(NamedTuple):
    """The options of a pooling in torch's order, with one number for each spatial axis."""

    kernel: tuple[int, ...]
    stride: tuple[int, ...]
    padding: tuple[int, ...]
    dilation: tuple[int, ...]
    ceil_mode: bool


@functools.lru_cache(maxsize=1024)
def window_axes(sizes: tuple[int, ...], window: Window) -> tuple[Axis, ...]:
    axes = []
    for size, kernel, stride, padding, dilation in zip(sizes, *window[:4], strict=True):
        steps = (size + 2 * padding - (kernel - 1) * dilation - 1 + window.ceil_mode * (stride - 1)) // stride
        starts_past_the_image = window.ceil_mode and steps * stride >= size + padding
        axes.append(windows(size, steps + 1 - starts_past_the_image, kernel, stride, padding, dilation))
    return tuple(axes)


@functools.lru_cache(maxsize=1024)
def averaging_axes(sizes: tuple[int, ...], window: Window, counts_padding: bool, divisor: Any) -> tuple[Axis, ...]:
    """Unless there is a divisor, a window's count is the product of its lengths."""
    axes: list[Axis] = []
    for axis, kernel, stride, padding in zip(window_axes(sizes, window), *window[:3], strict=True):
        counts: Any = Counter(link[0] for link in axis.links)
        if divisor:
            counts = dict.fromkeys(counts, 1 if axes else divisor)
        elif counts_padding:
            counts = {i: min(kernel, axis.inputs + 2 * padding - i * stride) for i in counts}
        axes.append(Axis(axis.inputs, axis.outputs, ((i, input, 1 / counts[i]) for i, input, _ in axis.links)))
    return tuple(axes)


@functools.lru_cache(maxsize=512)
def repeating_axis(inputs: int, times: int) -> Axis:
    return Axis(inputs, inputs * times, ((i, i // times, 1.0) for i in range(inputs * times)))


@functools.lru_cache(maxsize=512)
def linear_axis(inputs: int, outputs: int, align_corners: bool, scale: float | None) -> Axis:
    """The neighbours are those that torch finds in float32, and their shares are exact."""
    if inputs == outputs:
        return Axis(inputs, outputs, ((i, i, share) for i in range(inputs) for share in (1.0, 0.0)))
    step = (inputs - 1) / (outputs - 1) if align_corners else 1 / scale if scale else inputs / outputs
    shift = 0.0 if align_corners else 0.5
    kinds: Any = np.float32, np.float64
    rounded, exact = (((np.arange(outputs, dtype=kind) + shift) * kind(step) - shift).clip(0) for kind in kinds)
    below = np.minimum(rounded.astype(int), inputs - 1)
    shares = enumerate(zip(below.tolist(), (exact - below).clip(0, 1).tolist(), strict=True))
    links = ((i, min(low + k, inputs - 1), share if k else 1 - share) for i, (low, share) in shares for k in (0, 1))
    return Axis(inputs, outputs, links)


def output_shape(input: Sequence[int], axes: Sequence[Axis]) -> tuple[int, ...]:
    return *input[:2], *(axis.outputs for axis in axes)


def resample(input: Tensor, axes: Sequence[Axis], saves_input: bool = False, keeps_layout: bool = False) -> Tensor:
    """Apply a matrix along each spatial axis. A checkpoint expects an average pooling to save its input.

    With `keeps_layout`, the output is channels-last if the input is, and so is the input's gradient if the output's is.
    """
    if torch.is_grad_enabled() and input.requires_grad:
        return _Resample.apply(input, axes, saves_input, keeps_layout)
    return _kernels(input).resample(input, axes, keeps_layout)


def max_pool(input: Tensor, window: Window, returns_indices: bool) -> tuple[Tensor, Any]:
    """The maxima and their indices, which are None if nothing needs them."""
    needs_gradient, indices = torch.is_grad_enabled() and input.requires_grad, None
    if needs_gradient or returns_indices:
        shape = output_shape(input.shape, window_axes(input.shape[2:], window))
        indices = new_empty(input.new_empty(0, dtype=torch.int64), shape)
    return (_MaxPool.apply if needs_gradient else _kernels(input).max_pool)(input, window, indices), indices


def _kernels(input: Tensor) -> Any:
    return implementation("pooling", select("pooling", input.device))


def _plain(upstream: Tensor) -> Tensor:
    """A MetaTensor's memory is ordinary."""
    return as_plain_tensor(upstream) if type(upstream).__torch_dispatch__ is Tensor.__torch_dispatch__ else upstream


class _Resample(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, input: Tensor, axes: Sequence[Axis], saves_input: bool, keeps_layout: bool) -> Tensor:
        ctx.axes, ctx.keeps_layout = axes, keeps_layout
        if saves_input:
            ctx.save_for_backward(input)
        return _kernels(input).resample(input, axes, keeps_layout)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None, None, None]:
        upstream = _plain(upstream)
        run = resample if is_plain_eager(upstream) else reference_resample
        gradient = run(upstream, [axis.transposed for axis in ctx.axes], keeps_layout=ctx.keeps_layout)
        return gradient, None, None, None


class _MaxPool(torch.autograd.Function):
    """It saves what torch's node does. The gradient is torch's, which only has to scatter."""

    @staticmethod
    def forward(ctx: Any, input: Tensor, window: Window, indices: Tensor) -> Tensor:
        output, ctx.window = _kernels(input).max_pool(input, window, indices), window
        ctx.save_for_backward(input, indices)
        return output

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None, None]:
        (input, indices), upstream = ctx.saved_tensors, _plain(upstream)
        scatter = getattr(torch.ops.aten, f"max_pool{input.dim() - 2}d_with_indices_backward")
        if torch.is_grad_enabled() or not is_plain_eager(upstream):
            return scatter(upstream, input, *ctx.window, indices), None, None
        return scatter(upstream, input, *ctx.window, indices, grad_input=new_empty(upstream, input.shape)), None, None


def reference_resample(input: Tensor, axes: Sequence[Axis], keeps_layout: bool = False) -> Tensor:
    is_channels_last = keeps_layout and looks_channels_last(input)
    for dim, axis in enumerate(axes, 2):
        outputs, inputs, factors = zip(*axis.links, strict=True)
        terms = input.index_select(dim, torch.tensor(inputs, device=input.device))
        scales = torch.tensor(factors, dtype=input.dtype, device=input.device).view(-1, *[1] * (input.dim() - dim - 1))
        zeros = input.new_zeros((*input.shape[:dim], axis.outputs, *input.shape[dim + 1 :]))
        input = zeros.index_add(dim, torch.tensor(outputs, device=input.device), terms * scales)
    return input.movedim(1, -1).contiguous().movedim(-1, 1) if is_channels_last else input


def reference_max_pool(input: Tensor, window: Window, indices: Tensor | None) -> Tensor:
    """The maxima. It also fills the indices, if there are any."""
    output, found = getattr(torch.ops.aten, f"max_pool{input.dim() - 2}d_with_indices")(input, *window)
    if indices is not None:
        indices.copy_(found)
    return output


def cpu_resample(input: Tensor, axes: Sequence[Axis], keeps_layout: bool) -> Tensor:
    output = new_batch(input, output_shape(input.shape, axes), keeps_layout and looks_channels_last(input))
    extension().resample_axes(planar_or_interleaved(input), output, *three_compiled(axes), threads())
    return output


def cpu_max_pool(input: Tensor, window: Window, indices: Tensor | None) -> Tensor:
    axes = window_axes(input.shape[2:], window)
    output = new_empty(input, output_shape(input.shape, axes))
    extension().max_pool(dense(input), output, indices, *three_compiled(axes), threads())
    return output
