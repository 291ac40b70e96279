"""Calls a Compose, MONAI's or fastcore's, through a pipeline, and explains how it runs."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from typing import Any

from monai.transforms import ThreadUnsafe

from fastcore._lazy.explain import Explanation, Step
from fastcore._targets.monai.fusing.pipeline import Fallbacks, Pipeline
from fastcore._targets.monai.fusing.planning import PlannedStep, flattened, plan_steps
from fastcore._targets.monai.fusing.softmax_argmax import without_unread_softmax
from fastcore._targets.monai.sample import borrow, materialize
from fastcore._targets.target import DROP_IN, Reporter


def fallbacks_of(compose: Any) -> Fallbacks:
    """Why samples have not fitted this Compose's rules. The disk cache's fingerprint skips the attribute."""
    return vars(compose).setdefault("_fastcore_fallbacks", {})


def plan_call(
    compose: Any, start: int = 0, end: int | None = None, threading: bool = False, reporter: Reporter = DROP_IN
) -> list[PlannedStep]:
    transforms = compose.transforms[start:end]
    if threading:
        transforms = [copy.deepcopy(each) if isinstance(each, ThreadUnsafe) else each for each in transforms]
    following = () if end is None else compose.transforms[end:]
    return without_unread_softmax(plan_steps(transforms, start, following, reporter))


def call_fused(
    compose: Any, item: Any, start: int = 0, end: int | None = None, threading: bool = False, is_borrowed: bool = False
) -> Any:
    """As `compose(item, start, end, threading)`. A borrowed item is a cache's, and may hold compact arrays."""
    pipeline, steps = Pipeline(fallbacks_of(compose)), plan_call(compose, start, end, threading)
    return pipeline.run(steps, borrow(item, pipeline.backends) if is_borrowed else item, materialize)


def explain_steps(
    steps: Sequence[PlannedStep], fallbacks: Fallbacks, overall_reason: str | None, cached: bool = False
) -> Explanation:
    """`overall_reason` says why none of the steps is fused, if that is so."""
    explanation = Explanation()
    for step in flattened(steps):
        reason = overall_reason or step.fallback_reason or fallbacks.get((step.position, step.name))
        explanation.append(Step(step.name, not reason, reason or "it has a rule", len(step.position) - 1, cached))
    return explanation
