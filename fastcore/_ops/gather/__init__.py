"""The gather behind fused augmentation. spec.py says what a backend is given."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from fastcore._ops.gather.spec import OUTPUTS, Plan
from fastcore._ops.select import implementation

_SOURCES = {dtype for dtype in OUTPUTS if dtype.itemsize <= 2} | {torch.float32}  # which fp32 holds exactly


def gather(backend: str, plans: Sequence[Plan], out: Tensor) -> None:
    out = out if out.dim() == 5 else out.unsqueeze(2)
    covered = out.dtype in OUTPUTS and out[0, 0].numel() < 2**31 and all(_covered(plan, out.dtype) for plan in plans)
    implementation("gather", backend if covered else "reference").gather(plans, out)


def _covered(plan: Plan, dtype: torch.dtype) -> bool:
    exact = dtype != torch.float64 or (plan.intensity is None and not plan.holes)
    reach = sum((size - 1) * abs(stride) for size, stride in zip(plan.window, plan.strides, strict=True))
    return plan.source.dtype in _SOURCES and exact and reach < 2**31 and max(*plan.window, *plan.size) < 2**22
