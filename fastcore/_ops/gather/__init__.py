"""The gather behind fused transforms. spec.py says what a plan is. `backend` comes from `select("gather", device)`."""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor

from fastcore._ops.gather.spec import Box, Plan
from fastcore._ops.gather.tables import is_covered
from fastcore._ops.select import implementation


def gather(backend: str, plans: Sequence[Plan], outs: Tensor | Sequence[Tensor]) -> None:
    """Write each plan's result to its output.

    Args:
        backend: The backend to use where it covers the plans.
        plans: What to make.
        outs: A contiguous (batch, C, *size) tensor, or one contiguous (C, *size) tensor for each plan.
    """
    if not isinstance(outs, Tensor):
        for plan, out in zip(plans, outs, strict=True):
            gather(backend, [plan], out[None])
        return
    outs = outs if outs.dim() == 5 else outs.unsqueeze(2)
    covered = outs.numel() and all(is_covered(plan, outs.dtype) for plan in plans)
    implementation("gather", backend if covered else "reference").gather(plans, outs)


def statistics(backend: str, plans: Sequence[Plan], nonzero: bool) -> list[Tensor]:
    """Measure what each plan would output.

    Args:
        backend: The backend to use where it covers the plans.
        plans: What to measure.
        nonzero: Whether to leave out the voxels that are 0.

    Returns:
        For each plan, a float64 (C, 5) tensor on its source's device: each channel's count, minimum, maximum, mean and
        sum of squared deviations. A channel with no voxel to count has 0, inf, -inf, 0 and 0.
    """
    return implementation("gather", "reference").statistics(plans, nonzero)


def bounding_box(backend: str, plan: Plan) -> Box | None:
    """The start and stop of the output voxels that are above 0 in any channel, or None if there are none."""
    return implementation("gather", "reference").bounding_box(plan)


def gather_labels(backend: str, plan: Plan, out: Tensor) -> None:
    """Write `argmax` over the channels that the plan would output to a contiguous (1, *size) tensor of any dtype."""
    implementation("gather", "reference").gather_labels(plan, out)
