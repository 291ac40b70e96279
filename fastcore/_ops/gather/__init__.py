"""The gather behind fused transforms. spec.py says what a plan is. `backend` comes from `select("gather", device)`."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from fastcore._ops.gather.spec import Box, Plan
from fastcore._ops.gather.tables import TYPES, is_covered
from fastcore._ops.select import implementation


def gather(backend: str, plans: Sequence[Plan], outs: Tensor | Sequence[Tensor]) -> None:
    """Write each plan's result to its output.

    Args:
        backend: The backend to use where it covers the plans.
        plans: What to make.
        outs: A contiguous (batch, C, *size) tensor, or one contiguous (C, *size) tensor for each plan.
    """
    if len(plans) != len(outs):
        raise ValueError(f"there must be one output for each of the {len(plans)} plans; got {len(outs)}")
    if not plans:
        return
    each = [outs] * len(plans) if isinstance(outs, Tensor) else outs
    covered = []
    for plan, out in zip(plans, each, strict=True):
        _check_output(plan, out, plan.source.shape[0], out is outs)
        covered.append(backend != "reference" and is_covered(plan, out.dtype))
    if all(covered) or not any(covered):
        implementation("gather", backend if covered[0] else "reference").gather(plans, outs)
        return
    for name, wanted in ((backend, True), ("reference", False)):
        chosen = [index for index, found in enumerate(covered) if found == wanted]
        implementation("gather", name).gather([plans[index] for index in chosen], [outs[index] for index in chosen])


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
    covered = all(is_covered(plan, None) for plan in plans)
    return implementation("gather", backend if covered else "reference").statistics(plans, nonzero) if plans else []


def bounding_box(backend: str, plan: Plan) -> Box | None:
    """The start and stop of the output voxels that are above 0 in any channel, or None if there are none."""
    # An integer keeps its sign in float32.
    covered = is_covered(plan, None if plan.source.is_floating_point() or plan.program else torch.float32)
    return implementation("gather", backend if covered else "reference").bounding_box(plan)


def gather_labels(backend: str, plan: Plan, out: Tensor) -> None:
    """Write `argmax` over the channels that the plan would output to a contiguous (1, *size) tensor of any dtype."""
    _check_output(plan, out, 1, False)
    covered = out.dtype in TYPES and is_covered(plan, None)
    implementation("gather", backend if covered else "reference").gather_labels(plan, out)


def _check_output(plan: Plan, out: Tensor, channels: int, batched: bool) -> None:
    shape, expected = tuple(out.shape)[batched:], (channels, *plan.size)
    fits = shape == expected or (plan.size[0] == 1 and shape == (channels, *plan.size[1:]))
    if not (fits and out.is_contiguous() and out.device == plan.source.device):
        raise ValueError(
            f"a plan's output must be contiguous, of shape {expected} and on {plan.source.device}; "
            f"got the shape {shape} and the strides {out.stride()} on {out.device}"
        )
