"""The gather, a sample and a step at a time."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from fastcore._ops.gather.spec import COPY, LINEAR, Plan

_PADDINGS = ("zeros", "border", "reflection")


def gather(plans: Sequence[Plan], out: Tensor) -> None:
    for plan, sample in zip(plans, out, strict=True):
        values = _window(plan)
        wide = torch.float32 if values.is_mps else torch.float64
        if plan.mode != COPY:
            values = _resample(values.to(wide), plan).float()
        if plan.intensity is not None:
            gain, bias = torch.from_numpy(plan.intensity).to(values.device, wide)[..., None, None, None]
            values = (values * gain + bias).to(
                torch.float64 if torch.float64 in (values.dtype, out.dtype) else torch.float32
            )
        sample.copy_(values)
        for hole in plan.holes:
            sample[(slice(None), *map(slice, hole.start, hole.stop))] = torch.from_numpy(hole.fill)[:, None, None, None]


def _window(plan: Plan) -> Tensor:
    source, backward = plan.source, [axis for axis in range(3) if plan.strides[axis] < 0]
    start = source.storage_offset() + plan.offset + sum((plan.window[a] - 1) * plan.strides[a] for a in backward)
    window = source.as_strided((len(source), *plan.window), (source.stride(0), *map(abs, plan.strides)), start)
    return window.flip([axis + 1 for axis in backward]) if backward else window


def _resample(window: Tensor, plan: Plan) -> Tensor:
    first, second, third = (torch.from_numpy(steps.T.copy()).to(window) for steps in plan.steps)
    coordinates = first[:, None, None] + second[:, None] + third
    grid = ((2 * coordinates + 1) / window.new_tensor(plan.window) - 1).flip(-1)
    mode = "bilinear" if plan.mode == LINEAR else "nearest"
    return torch.nn.functional.grid_sample(window[None], grid[None], mode, _PADDINGS[plan.padding], False)[0]
