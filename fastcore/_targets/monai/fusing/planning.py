"""Decides how each transform of a Compose runs, as far as that does not depend on the sample."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Iterator, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple

from monai.config import USE_META_DICT
from monai.transforms import Transform

from fastcore._compat.transforms import STOCK_CALLS, Compose, OneOf, RandomOrder, SomeOf, stock_class
from fastcore._targets.monai.rules import RULES, Rule
from fastcore._targets.monai.rules.zero_tests import WARPS, unsupported_before

COMPOSES = (Compose, OneOf, RandomOrder, SomeOf)

FUSING = ContextVar("FUSING", default=True)  # false while a loader with fuse=False reads its data set


class PlannedStep(NamedTuple):
    transform: Any
    position: tuple[int, ...]  # its index in each Compose around it, from the outermost
    rule: Rule | None  # None for a nested Compose, and for a transform that runs as written
    fallback_reason: str | None  # why it runs as written, if it does
    inner_steps: Sequence[PlannedStep] = ()  # of a nested Compose that is fused

    @property
    def name(self) -> str:
        return getattr(self.transform, "__name__", type(self.transform).__name__)


def plan_steps(
    transforms: Sequence[Any], first: int = 0, outer: tuple[int, ...] = (), following: Sequence[Any] = ()
) -> list[PlannedStep]:
    """Plan some transforms of a Compose.

    Args:
        transforms: Consecutive transforms of the Compose.
        first: The first one's index in it.
        outer: The Compose's own position.
        following: Other transforms that may run after each of these.
    """
    return [
        _plan_step(transform, (*outer, first + index), (*transforms[index + 1 :], *following))
        for index, transform in enumerate(transforms)
    ]


def flattened(steps: Sequence[PlannedStep]) -> Iterator[PlannedStep]:
    for step in steps:
        yield step
        yield from flattened(step.inner_steps)


def unsupported_outermost(compose: Any) -> str | None:
    """Why nothing can be fused when this is called on a sample, if that is so."""
    if stock_class(compose) is not Compose:
        return f"the outermost transform is a {type(compose).__name__}, and not a plain Compose"
    return _unsupported_changes(compose) or unsupported_compose_options(compose, compose.lazy)


def unsupported_compose_options(compose: Any, lazy: bool | None = False) -> str | None:
    """An inner Compose is not lazy, whatever it says, if the outermost is not."""
    if not FUSING.get():
        return "fuse=False"
    if lazy is not False:
        return "the Compose is lazy"
    if compose.map_items != 1 or compose.unpack_items:
        return "the Compose sets map_items or unpack_items"
    if compose.log_stats is not False or compose.overrides:
        return "the Compose sets log_stats or overrides"
    return "MONAI's USE_META_DICT is set" if USE_META_DICT else None


def _plan_step(transform: Any, position: tuple[int, ...], following: Sequence[Any]) -> PlannedStep:
    stock = stock_class(transform)
    if stock in COMPOSES:
        reason = _unsupported_changes(transform) or unsupported_compose_options(transform)
        if stock in (RandomOrder, SomeOf):
            following = (*transform.transforms, *following)
        inner_steps = () if reason else plan_steps(transform.transforms, 0, position, following)
        return PlannedStep(transform, position, None, reason, inner_steps)
    if rule := RULES.get(stock):
        reason = _unsupported_changes(transform) or rule.unsupported_options(transform)
        if not reason and stock in WARPS:
            reason = unsupported_before(transform, following)
        return PlannedStep(transform, position, None if reason else rule, reason)
    base = next((kind for kind in type(transform).__mro__ if kind in RULES or kind in COMPOSES), None)
    return PlannedStep(transform, position, None, f"it is a subclass of {base.__name__}" if base else "it has no rule")


def _unsupported_changes(transform: Any) -> str | None:
    """A rule stands for MONAI's own code, so nothing of the transform, or of its parts, may have been replaced."""
    kind, attributes = stock_class(transform), vars(transform)
    if STOCK_CALLS.get(kind) is not kind.__call__:
        return f"it uses a {kind.__name__} whose code is not MONAI's"
    if not _method_names(kind).isdisjoint(attributes):
        return f"a method of its {kind.__name__} has been replaced"
    if not getattr(transform, "tracing", True):
        return "tracing is off"
    for name, part in attributes.items():
        if not callable(part) or name in _argument_names(kind):
            continue
        if reason := _unsupported_changes(part) if isinstance(part, Transform) else f"its {name} has been replaced":
            return reason
    return None


@functools.cache
def _method_names(kind: type) -> frozenset[str]:
    return frozenset(name for name in dir(kind) if callable(getattr(kind, name, None)))


@functools.cache
def _argument_names(kind: type) -> frozenset[str]:
    return frozenset(inspect.signature(kind.__init__).parameters)  # type: ignore[misc]
