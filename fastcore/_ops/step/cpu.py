"""The step in csrc/step.cpp: one call unscales, clips, updates all tensors and advances the schedule."""

from __future__ import annotations

import torch

from fastcore._backends.schedule import Schedule
from fastcore._ops.extension import _C
from fastcore._ops.select import threads
from fastcore._ops.step.spec import Group, Guard, State


def step(groups: list[Group], state: State, schedule: Schedule | None, guard: Guard, device: torch.device) -> bool:
    factor = 1.0 if guard.grad_scale is None else guard.grad_scale.double().reciprocal().item()
    skip = guard.found_inf is not None and bool(guard.found_inf)
    return _C.step(groups, state, schedule, factor, skip, guard.max_norm, guard.norm, threads())
