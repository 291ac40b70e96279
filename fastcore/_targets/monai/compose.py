"""MONAI's `Compose`."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import monai.transforms
import numpy as np
from monai.data import MetaTensor, get_track_meta
from monai.transforms import Activations, AsDiscrete, Flip, RandFlip
from torch import Tensor

from fastcore._lazy.backends import missing_backend
from fastcore._targets.monai.fusing.calls import call_fused, plan_call
from fastcore._targets.monai.fusing.overlapping_crops import check_crops_are_not_overwritten
from fastcore._targets.monai.fusing.planning import NO_RULE, unsupported_compose_options
from fastcore._targets.monai.fusing.supervision import SupervisedPipeline
from fastcore._targets.monai.sample import materialize
from fastcore._targets.target import Reporter, Target, Unsupported
from fastcore._tree import as_plain_tensor

_CONVERTERS = ("CastToType", "EnsureType", "Identity", "ScaleIntensity", "ToDevice", "ToNumpy", "ToTensor")
# For each transform, the most elements that such a value may have: any array, class scores, or a bare tensor to flip.
_TRIFLES: dict[type, Callable[[Any], int]] = {
    **{getattr(monai.transforms, name + form): lambda value: 1 << 14 for name in _CONVERTERS for form in ("", "d")},
    **dict.fromkeys(
        (Activations, AsDiscrete), lambda value: 1 << 16 if type(value) is Tensor and value.dim() < 2 else 0
    ),
    **dict.fromkeys((Flip, RandFlip), lambda value: 1 << 16 if type(value) is Tensor and not get_track_meta() else 0),
}


class _ComposeCall(Target):
    """The input may be a `Sample` that borrows a cache's item."""

    part = "transforms"
    is_repeatable = False  # the user's transforms must not run twice. The pipeline repeats what lies between them

    def intercept(self, reporter: Reporter, compose: Any, /, *args: Any, **kwargs: Any) -> Any:
        if len(args) == 1 and not kwargs and _is_trifle(compose, *args):
            return _apply_alone(compose.transforms[0], *args)
        return reporter.replace(compose, *args, **kwargs)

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
            if _is_trifle(compose, input_):
                return _apply_alone(compose.transforms[0], input_)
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


def _is_trifle(compose: Any, item: Any) -> bool:
    """Whether MONAI's one transform would be done with these small arrays before a plan is made."""
    if len(compose.transforms) != 1 or (kind := type(transform := compose.transforms[0])) not in _TRIFLES:
        return False
    values = item.values() if type(item) is dict else [item]
    is_small = all(_is_small(value, _TRIFLES[kind](value)) for value in values)
    return is_small and not getattr(transform, "lazy", False) and not unsupported_compose_options(compose, compose.lazy)


def _is_small(value: Any, most: int) -> bool:
    if (kind := type(value)) is MetaTensor:
        return not value.pending_operations and as_plain_tensor(value).numel() <= most
    return math.prod(value.shape) <= most if kind in (Tensor, np.ndarray) else most > 0 and kind in (str, int, float)


def _apply_alone(transform: Any, item: Any) -> Any:
    try:
        return transform(item)
    except Exception as error:
        raise RuntimeError(f"applying transform {transform}") from error  # as MONAI's


def _is_range(compose: Any, start: Any, end: Any) -> bool:
    stop = len(compose.transforms) if end is None else end
    return isinstance(start, int) and isinstance(stop, int) and 0 <= start < stop <= len(compose.transforms)


def pipeline_name(kind: str, transforms: Sequence[Any]) -> str:
    """Such as "Compose(LoadImaged ... Spacingd)"."""
    ends = (transforms[0], transforms[-1]) if len(transforms) > 1 else transforms
    names = [getattr(transform, "__name__", type(transform).__name__) for transform in ends]
    return f"{kind}({(' ... ' if len(transforms) > 2 else ', ').join(names)})"


COMPOSE = _ComposeCall("monai.transforms.compose:Compose.__call__")
