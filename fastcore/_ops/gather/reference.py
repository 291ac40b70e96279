"""The gather in plain torch ops, a plan and a step at a time. Only `bounding_box` waits for a GPU."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fastcore._ops.gather import spec
from fastcore._ops.gather.spec import Box, Instruction, Plan, Taps

_PADDINGS = ("zeros", "border", "reflection")
# torch can convert these dtypes, but not flip or index them.
_SIGNED = {torch.uint16: torch.int16, torch.uint32: torch.int32, torch.uint64: torch.int64}
_ARITHMETIC: dict[int, Any] = {
    spec.ADD: torch.add,
    spec.SUBTRACT: torch.sub,
    spec.MULTIPLY: torch.mul,
    spec.DIVIDE: torch.div,
}
_ALL = slice(None)


def gather(plans: Sequence[Plan], outs: Tensor | Sequence[Tensor]) -> None:
    for plan, out in zip(plans, outs, strict=True):
        write(plan, out)


def write(plan: Plan, out: Tensor) -> None:
    values = _evaluate(plan, out.dtype)
    out.view(values.shape).copy_(values)


def statistics(plans: Sequence[Plan], nonzero: bool) -> list[Tensor]:
    return [_statistics(_evaluate(plan, None).flatten(1).to(_widest(plan.source)), nonzero) for plan in plans]


def bounding_box(plan: Plan) -> Box | None:
    values = _evaluate(plan, None)
    positive = ((values.double() if values.dtype in _SIGNED else values) > 0).any(0)
    found = [positive.any(others).nonzero().flatten().tolist() for others in ((1, 2), (0, 2), (0, 1))]
    return (tuple(along[0] for along in found), tuple(along[-1] + 1 for along in found)) if found[0] else None


def gather_labels(plan: Plan, out: Tensor) -> None:
    def channel(index: int) -> Tensor:
        values = _evaluate(plan, None, slice(index, index + 1))
        return values.double() if values.dtype in _SIGNED else values

    best = channel(0)
    labels = torch.zeros_like(best, dtype=torch.int32)
    for index in range(1, len(plan.source)):
        values = channel(index)
        wins = (values > best) | (values.isnan() & ~best.isnan())
        best = torch.where(wins, values, best)
        labels.masked_fill_(wins, index)
    out.view(labels.shape).copy_(labels)


def _statistics(values: Tensor, nonzero: bool) -> Tensor:
    counted = values != 0 if nonzero else torch.ones_like(values, dtype=torch.bool)
    count = counted.sum(1).to(values.dtype)
    mean = values.sum(1) / count.clamp(min=1)
    squares = torch.where(counted, values - mean[:, None], 0).square().sum(1)
    if not values.shape[1]:
        return torch.stack([count, count + torch.inf, count - torch.inf, mean, squares], 1)
    low, high = torch.where(counted, values, torch.inf).amin(1), torch.where(counted, values, -torch.inf).amax(1)
    return torch.stack([count, low, high, mean, squares], 1)


def _evaluate(plan: Plan, dtype: torch.dtype | None, channels: slice = _ALL) -> Tensor:
    """Some channels of the output, before its conversion. Values keep their dtype until arithmetic touches them."""
    widest = _widest(plan.source)
    working = widest if spec.needs_float64(plan, dtype) else torch.float32
    values = _window(plan, channels)
    if plan.mode == spec.COPY:
        values = _pad(values, plan)
    elif plan.mode == spec.SEPARABLE:
        values = _run(plan.source_program, values, working, channels)
        # The axes that shrink most go first, which keeps the temporaries small.
        for axis in sorted(range(3), key=lambda axis: plan.size[axis] / plan.window[axis]):
            if (taps := plan.taps[axis]) is not None:
                values = _apply_taps(values, axis + 1, taps)
    else:
        warped = _warp(values.to(widest), plan)
        values = warped if plan.mode == spec.LINEAR else warped.to(values.dtype)
    return _run(plan.program, values.to(working) if spec.interpolates(plan) else values, working, channels)


def _widest(tensor: Tensor) -> torch.dtype:
    return torch.float32 if tensor.is_mps else torch.float64


def _upload(array: np.ndarray, like: Tensor, dtype: torch.dtype) -> Tensor:
    tensor = torch.from_numpy(np.array(array, order="C")).to(dtype)
    return tensor.pin_memory().to(like.device, non_blocking=True) if like.is_cuda else tensor.to(like.device)


def _signed(values: Tensor) -> Tensor:
    return values.view(_SIGNED[values.dtype]) if values.dtype in _SIGNED else values


def _like(moved: Tensor, original: Tensor) -> Tensor:
    return moved.view(original.dtype) if original.dtype in _SIGNED else moved


def _window(plan: Plan, channels: slice) -> Tensor:
    source, backward = plan.source.detach()[channels], [axis for axis in range(3) if plan.strides[axis] < 0]
    if 0 in plan.window:
        return source.new_empty((len(source), *plan.window))
    start = source.storage_offset() + plan.offset + sum((plan.window[a] - 1) * plan.strides[a] for a in backward)
    window = source.as_strided((len(source), *plan.window), (source.stride(0), *map(abs, plan.strides)), start)
    return _like(_signed(window).flip([axis + 1 for axis in backward]), window) if backward else window


def _pad(window: Tensor, plan: Plan) -> Tensor:
    if not any(plan.origin) and tuple(plan.size) == tuple(plan.window):
        return window
    padded = window.new_zeros((len(window), *plan.size))
    read, written = [_ALL], [_ALL]
    for origin, size, length in zip(plan.origin, plan.size, plan.window, strict=True):
        start, stop = max(origin, 0), min(origin + size, length)
        if start >= stop:
            return padded
        read.append(slice(start, stop))
        written.append(slice(start - origin, stop - origin))
    padded[tuple(written)] = window[tuple(read)]
    return padded


def _apply_taps(values: Tensor, axis: int, taps: Taps) -> Tensor:
    indices = _upload(taps.indices.T, values, torch.int64)
    if taps.weights is None:
        return _like(_signed(values).index_select(axis, indices[0]), values)
    values = values.to(_widest(values))
    weights = _upload(taps.weights.T, values, values.dtype).view(*indices.shape, *(1,) * (3 - axis))
    total = values.new_zeros(())
    for index, weight in zip(indices, weights, strict=True):
        total = values.index_select(axis, index).mul_(weight).masked_fill_(weight == 0, 0).add_(total)
    return total


def _warp(window: Tensor, plan: Plan) -> Tensor:
    first, second, third = (_upload(steps.T, window, window.dtype) for steps in plan.steps)
    coordinates = first[:, None, None] + second[:, None] + third
    if plan.displacement is not None:
        coordinates += plan.displacement.reshape(3, *plan.size).movedim(0, -1)
    grid = ((2 * coordinates + 1) / _upload(np.array(plan.window), window, window.dtype) - 1).flip(-1)
    mode = "bilinear" if plan.mode == spec.LINEAR else "nearest"
    return torch.nn.functional.grid_sample(window[None], grid[None], mode, _PADDINGS[plan.padding], False)[0]


def _run(program: Sequence[Instruction], values: Tensor, working: torch.dtype, channels: slice) -> Tensor:
    def operand(value: Any) -> Tensor:
        if not isinstance(value, Tensor | np.ndarray):
            return values.new_full((), float(value), dtype=_widest(values)).to(working)
        tensor = value.to(working) if isinstance(value, Tensor) else _upload(value, values, working)
        return tensor.reshape(()) if tensor.numel() == 1 else tensor.reshape(-1, 1, 1, 1)[channels]

    for opcode, a, b, c in program:
        if opcode == spec.CAST:
            values = values.to(a)
            continue
        values = values.to(working)
        if opcode in _ARITHMETIC:
            values = _ARITHMETIC[opcode](values, operand(a))
        elif opcode == spec.POWER:
            values = values.pow(operand(a))
        elif opcode == spec.CLAMP:
            values = values.clamp(operand(-torch.inf if a is None else a), operand(torch.inf if b is None else b))
        elif opcode == spec.NORMALIZE_NONZERO:
            values = torch.where(values != 0, (values - operand(a)) / operand(b), values)
        elif opcode in (spec.KEEP_ABOVE, spec.KEEP_BELOW):
            kept = values > operand(a) if opcode == spec.KEEP_ABOVE else values < operand(a)
            values = torch.where(kept, values, operand(b))
        elif opcode == spec.ADD_BUFFER:
            values = values + a.reshape(len(a), *values.shape[1:])[channels if len(a) > 1 else _ALL]
        elif opcode in (spec.FILL_BOX, spec.FILL_OUTSIDE_BOX):
            inside = values.new_zeros(values.shape[1:], dtype=torch.bool)
            inside[tuple(slice(max(start, 0), max(stop, 0)) for start, stop in zip(a, b, strict=True))].fill_(True)
            values = torch.where(inside if opcode == spec.FILL_BOX else ~inside, operand(c), values)
        else:
            raise ValueError(f"the opcode must be one of those in fastcore._ops.gather.spec; got {opcode!r}")
    return values
