"""The step in csrc/step.cpp: one call unscales, clips, updates all tensors and advances the schedule."""

from __future__ import annotations

import torch

from fastcore._ops.extension import _C
from fastcore._ops.select import threads
from fastcore._ops.step.schedule import Schedule
from fastcore._ops.step.spec import GradientScaling, Group, State


def step(
    groups: list[Group], state: State, schedule: Schedule | None, scaling: GradientScaling, device: torch.device
) -> bool:
    factor = 1.0 if scaling.grad_scale is None else scaling.grad_scale.double().reciprocal().item()
    skip = scaling.found_inf is not None and bool(scaling.found_inf)
    return _C.step(groups, state, schedule, factor, skip, scaling.max_norm, scaling.norm, threads())
