"""Calls a Compose, MONAI's or fastcore's, through the engine."""

from __future__ import annotations

import copy
from typing import Any

from monai.transforms import ThreadUnsafe
from monai.transforms.lazy.functional import apply_pending_transforms

from fastcore._lazy.pipeline import Fallbacks, Pipeline
from fastcore._lazy.planning import plan_steps
from fastcore._lazy.sample import materialize


def fallbacks_of(compose: Any) -> Fallbacks:
    """Why samples have not fitted this Compose's rules. The disk cache's fingerprint skips the attribute."""
    return vars(compose).setdefault("_fastcore_fallbacks", {})


def call_fused(
    compose: Any, item: Any, start: int = 0, end: int | None = None, threading: bool = False, is_borrowed: bool = False
) -> Any:
    """As `compose(item, start, end, threading)`. A borrowed item is a cache's, and may hold compact arrays."""
    transforms = compose.transforms[start:end]
    if threading:
        transforms = [copy.deepcopy(each) if isinstance(each, ThreadUnsafe) else each for each in transforms]
    pipeline = Pipeline(fallbacks_of(compose))
    data = pipeline.run(plan_steps(transforms, start), pipeline.borrow(item) if is_borrowed else item)
    return apply_pending_transforms(materialize(data), None) if transforms else materialize(data)
