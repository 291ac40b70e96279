"""Decides how each transform of a Compose runs, as far as that does not depend on the sample."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

from monai.config import USE_META_DICT
from monai.data import ImageReader, MetaTensor
from monai.transforms import InvertibleTransform, Transform

from fastcore._compat.transforms import STOCK_CALLS, TRANSFORMS, Compose, OneOf, RandomOrder, SomeOf, stock_class
from fastcore._targets.monai.rules import RULES, Rule
from fastcore._targets.monai.rules.zero_tests import WARPS, unsupported_before
from fastcore._targets.target import DROP_IN, Reporter, summary
from fastcore._targets.upstream import Upstream

COMPOSES: dict[type, Upstream] = {kind: Upstream(kind, MetaTensor) for kind in (Compose, OneOf, RandomOrder, SomeOf)}
NO_RULE = "it has no rule"

FUSING = ContextVar("FUSING", default=True)


@contextmanager
def fusing_if(is_on: bool) -> Iterator[None]:
    """Unless `is_on`, nothing is fused within the block, not even by a Compose of fastcore's."""
    token = FUSING.set(is_on and FUSING.get())
    try:
        yield
    finally:
        FUSING.reset(token)


class PlannedStep(NamedTuple):
    transform: Any
    position: tuple[int, ...]  # its index in each Compose around it, from the outermost
    rule: Rule | None  # None for a nested Compose, and for a transform that runs as written
    fallback_reason: str | None  # why it runs as written, if it does
    runs_user_code: bool = True  # it may read or change anything, and must not run twice
    inner_steps: Sequence[PlannedStep] = ()  # of a nested Compose that is fused

    @property
    def name(self) -> str:
        return getattr(self.transform, "__name__", type(self.transform).__name__)


def plan_steps(
    transforms: Sequence[Any],
    first: int = 0,
    following: Sequence[Any] = (),
    reporter: Reporter = DROP_IN,
    outer: tuple[int, ...] = (),
) -> list[PlannedStep]:
    """Plan some transforms of a Compose.

    Args:
        transforms: Consecutive transforms of the Compose.
        first: The first one's index in it.
        following: Other transforms that may run after each of these.
        reporter: Says which parts of the patch are on.
        outer: The Compose's own position.
    """
    return [
        _plan_step(transform, (*outer, first + index), (*transforms[index + 1 :], *following), reporter)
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
    return _unsupported_changes(compose, Compose) or unsupported_compose_options(compose, compose.lazy)


def unsupported_compose_options(compose: Any, lazy: bool | None = False) -> str | None:
    """An inner Compose is not lazy, whatever it says, if the outermost is not."""
    if not FUSING.get():
        return "fuse=False"
    if reason := COMPOSES[Compose].reason:
        return reason
    if lazy is not False:
        return "the Compose is lazy"
    if compose.map_items != 1 or compose.unpack_items:
        return f"the Compose sets {'unpack_items' if compose.unpack_items else 'map_items'}"
    if compose.log_stats is not False or compose.overrides:
        return f"the Compose sets {'overrides' if compose.overrides else 'log_stats'}"
    return "MONAI's USE_META_DICT is set" if USE_META_DICT else None


def unsupported_options(rule: Rule, transform: Any) -> str | None:
    try:
        return rule.unsupported_options(transform)
    except Exception as error:  # MONAI's own code may take such options, or has the better message
        return f"its rule cannot read its options ({summary(error)})"


def _plan_step(transform: Any, position: tuple[int, ...], following: Sequence[Any], reporter: Reporter) -> PlannedStep:
    stock = stock_class(transform)
    if rule := RULES.get(stock):
        reason = rule.upstream.reason or _unsupported_changes(transform, stock) or unsupported_options(rule, transform)
        if rule.is_postprocessing and not reporter.is_enabled("postprocessing"):
            reason = "postprocessing is switched off"
        if not reason and stock in WARPS:
            reason = unsupported_before(transform, following)
        if not reason:
            runs_user_code = rule.calls_user_code or (_takes_code(stock) and _holds_user_code(transform))
            return PlannedStep(transform, position, rule, None, runs_user_code)
    elif upstream := COMPOSES.get(stock):
        reason = upstream.reason or _unsupported_changes(transform, stock) or unsupported_compose_options(transform)
        if stock in (RandomOrder, SomeOf):
            following = (*transform.transforms, *following)
        if not reason:
            steps = plan_steps(transform.transforms, 0, following, reporter, position)
            return PlannedStep(transform, position, None, None, any(step.runs_user_code for step in steps), steps)
    else:
        base = next((kind for kind in type(transform).__mro__ if kind in RULES or kind in COMPOSES), None)
        reason = f"it is a subclass of {base.__name__}" if base else NO_RULE
    return PlannedStep(transform, position, None, reason)


def _unsupported_changes(transform: Any, kind: type) -> str | None:
    """A rule stands for MONAI's own code, so nothing of the transform, or of its parts, may have been replaced."""
    attributes = vars(transform)
    if STOCK_CALLS.get(kind) is not kind.__call__:
        return f"it uses a {kind.__name__} whose code is not MONAI's"
    reason, parts = _replaced_or_parts(kind, tuple(attributes), tuple(map(type, attributes.values())))
    if not reason and not getattr(transform, "tracing", True):
        return "its tracing is off"
    for name in parts:
        reason = reason or _unsupported_changes(attributes[name], stock_class(attributes[name]))
    return reason


@functools.lru_cache(maxsize=1024)
def _replaced_or_parts(kind: type, names: tuple[str, ...], kinds: tuple[type, ...]) -> tuple[str | None, list[str]]:
    """From a transform's attributes and their classes: what has been replaced, or the transforms among them."""
    if any(callable(getattr(kind, name, None)) for name in names):
        return f"a method of its {kind.__name__} has been replaced", []
    pairs = zip(names, kinds, strict=True)
    parts: dict[str, type] = {name: each for name, each in pairs if _is_callable(each) and name not in _arguments(kind)}
    others = [name for name, each in parts.items() if not issubclass(each, TRANSFORMS)]
    return (f"its {others[0]} has been replaced", []) if others else (None, list(parts))


def _is_callable(kind: type) -> bool:
    """Of its instances."""
    return any("__call__" in vars(base) for base in kind.__mro__)


def _holds_user_code(option: Any, is_undone: bool = False) -> bool:
    """Whether this is, or holds, a function, a transform or a file reader that is not MONAI's."""
    kind: Any = type(option)
    if kind in (list, tuple):
        return any(_holds_user_code(each, is_undone) for each in option if not _is_harmless(each.__class__))
    if _is_harmless(kind):
        return False
    if isinstance(option, type) or not (callable(option) or isinstance(option, ImageReader)):
        return False
    if not str(getattr(option, "__module__", "")).startswith(("monai.", "fastcore.")):
        return True
    if isinstance(option, Compose):  # that of an Invertd, which calls only inverses
        return _holds_user_code([each for each in option.transforms if isinstance(each, InvertibleTransform)], True)
    parts = [getattr(option, "inv_func", None)] if is_undone else list(getattr(option, "__dict__", {}).values())
    return isinstance(option, Transform) and _holds_user_code(parts)


@functools.lru_cache(maxsize=1024)
def _is_harmless(kind: type) -> bool:
    """Most options are of such a class, and a plan is made for each sample of a user's own data set."""
    is_monais_reader = issubclass(kind, ImageReader) and kind.__module__.startswith("monai.")
    return is_monais_reader or kind in (type(None), bool, int, float, str, type)


@functools.cache
def _takes_code(kind: type) -> bool:
    """Few classes do, and the objects of the others need no search."""
    return any("Callable" in str(each.annotation) or name == "reader" for name, each in _arguments(kind).items())


@functools.cache
def _arguments(kind: type) -> dict[str, inspect.Parameter]:
    return dict(inspect.signature(kind.__init__).parameters)  # type: ignore[misc]
