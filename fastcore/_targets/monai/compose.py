"""MONAI's `Compose`."""

from __future__ import annotations

import math
from collections.abc import Sequence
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

_TRIFLE = 1 << 16  # elements
_SMALL = 1 << 14
_QUICK_NAMES = ("CastToType", "EnsureType", "Identity", "ScaleIntensity", "ToDevice", "ToNumpy", "ToTensor")
_QUICK = {getattr(monai.transforms, name + form) for name in _QUICK_NAMES for form in ("", "d")}


class _ComposeCall(Target):
    """The input may be a `Sample` that borrows a cache's item."""

    part = "transforms"
    is_repeatable = False  # the user's transforms must not run twice. The pipeline repeats what lies between them

    def intercept(self, reporter: Reporter, compose: Any, /, *args: Any, **kwargs: Any) -> Any:
        if len(args) == 1 and not kwargs and (_is_trifle(compose, *args) or _is_quick(compose, *args)):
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
    """Whether MONAI's one transform would be done before a plan is made: on class scores, or for a small bare flip."""
    if type(item) is not Tensor or len(compose.transforms) != 1 or item.numel() > _TRIFLE:
        return False
    kind = type(transform := compose.transforms[0])
    is_quick = (
        kind in (Activations, AsDiscrete) if item.dim() < 2 else kind in (Flip, RandFlip) and not get_track_meta()
    )
    is_lazy = getattr(transform, "lazy", False)
    return is_quick and not is_lazy and not unsupported_compose_options(compose, compose.lazy)


def _is_quick(compose: Any, item: Any) -> bool:
    """The same for a lone conversion or scaling of small arrays, where the patch's supervision adds to the plan."""
    if len(compose.transforms) != 1 or type(compose.transforms[0]) not in _QUICK:
        return False
    values = item.values() if type(item) is dict else [item]
    return all(map(_is_small, values)) and not unsupported_compose_options(compose, compose.lazy)


def _is_small(value: Any) -> bool:
    if (kind := type(value)) is MetaTensor:
        return not value.pending_operations and as_plain_tensor(value).numel() <= _SMALL
    return math.prod(value.shape) <= _SMALL if kind in (Tensor, np.ndarray) else kind in (str, int, float)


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
