"""The report of which transforms are fused."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from fastcore._lazy.pipeline import Fallbacks
from fastcore._lazy.planning import PlannedStep, flattened
from fastcore._lazy.sample import Backends
from fastcore._ops.select import usual_device


@dataclass(frozen=True)
class Step:
    """One transform, and how it runs."""

    name: str
    fused: bool
    reason: str
    depth: int = 0  # within nested Compose, OneOf, SomeOf and RandomOrder
    cached: bool = False  # it runs when a cache fills, and not for each sample

    def __str__(self) -> str:
        how = "fused" if self.fused else f"not fused, as {self.reason}"
        return f"{'  ' * self.depth}{self.name}: {'cached, ' * self.cached}{how}"


class Explanation(list[Step]):
    """Prints as one line for each transform."""

    def __str__(self) -> str:
        return "\n".join(map(str, self))


def missing_backend(device: torch.device | None = None) -> str | None:
    """Why nothing is fused for images on a device, by default the usual one, if the reason is the installation."""
    return None if Backends()[device or usual_device()] else "the compiled backend is not available"


def explain_steps(
    steps: Sequence[PlannedStep], fallbacks: Fallbacks, overall_reason: str | None, cached: bool = False
) -> Explanation:
    """`overall_reason` says why none of the steps is fused, if that is so."""
    explanation = Explanation()
    for step in flattened(steps):
        reason = overall_reason or step.fallback_reason or fallbacks.get((step.position, step.name))
        explanation.append(Step(step.name, not reason, reason or "it has a rule", len(step.position) - 1, cached))
    return explanation
