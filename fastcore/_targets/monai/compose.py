"""MONAI's `Compose`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from fastcore._lazy.backends import missing_backend
from fastcore._targets.monai.fusing.calls import call_fused, plan_call
from fastcore._targets.monai.fusing.overlapping_crops import check_crops_are_not_overwritten
from fastcore._targets.monai.fusing.planning import NO_RULE, unsupported_compose_options
from fastcore._targets.monai.fusing.supervision import SupervisedPipeline
from fastcore._targets.monai.sample import materialize
from fastcore._targets.target import Reporter, Target, Unsupported


class _ComposeCall(Target):
    """The input may be a `Sample` that borrows a cache's item."""

    part = "transforms"
    is_repeatable = False  # the user's transforms must not run twice. The pipeline repeats what lies between them

    def name(
        self, compose: Any, /, input_: Any = None, start: Any = 0, end: Any = None, *_: Any, **__: Any
    ) -> str | None:
        return pipeline_name("Compose", compose.transforms[start:end]) if _is_range(compose, start, end) else None

    def run(
        self,
        reporter: Reporter,
        compose: Any,
        /,
        input_: Any,
        start: Any = 0,
        end: Any = None,
        threading: bool = False,
        lazy: bool | None = None,
        *,
        _is_checked: bool = False,
        **unknown: Any,
    ) -> Any:
        if unknown or not _is_range(compose, start, end):
            raise Unsupported(f"it is given {', '.join(unknown) or 'no range of transforms'}")
        if reason := unsupported_compose_options(compose, compose.lazy if lazy is None else lazy):
            raise Unsupported(reason)
        if not reporter.is_patch:
            return call_fused(compose, input_, start, end, threading)
        if reason := missing_backend():
            raise Unsupported(reason)
        check_crops_are_not_overwritten(reporter, compose.transforms[start:end])
        steps = plan_call(compose, start, end, threading, reporter)
        if all(step.fallback_reason for step in steps):
            reasons = (f"{s.name} is not fused, as {s.fallback_reason}" for s in steps if s.fallback_reason != NO_RULE)
            raise Unsupported("; ".join(reasons) or "none of its transforms has a rule")
        return SupervisedPipeline(reporter, _is_checked).run(steps, input_, materialize)

    def run_checked(self, reporter: Reporter, /, *args: Any, **kwargs: Any) -> Any:
        return self.run(reporter, *args, **kwargs | {"_is_checked": True})

    def stock(self, compose: Any, /, input_: Any, *args: Any, **kwargs: Any) -> Any:
        return self.original(compose, materialize(input_), *args, **kwargs)


def _is_range(compose: Any, start: Any, end: Any) -> bool:
    stop = len(compose.transforms) if end is None else end
    return isinstance(start, int) and isinstance(stop, int) and 0 <= start < stop <= len(compose.transforms)


def pipeline_name(kind: str, transforms: Sequence[Any]) -> str:
    """Such as "Compose(LoadImaged ... Spacingd)"."""
    ends = (transforms[0], transforms[-1]) if len(transforms) > 1 else transforms
    names = [getattr(transform, "__name__", type(transform).__name__) for transform in ends]
    return f"{kind}({(' ... ' if len(transforms) > 2 else ', ').join(names)})"


COMPOSE = _ComposeCall("monai.transforms.compose:Compose.__call__")
