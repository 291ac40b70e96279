"""Runs modules that feed each other and nothing else, and fuses each norm among them with its activation."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from torch import nn

from fastcore._compat.module_calls import is_overridden
from fastcore.nn._known import ACTIVATIONS, CONVOLUTIONS, DROPOUTS, NORMS, is_known, is_sequential
from fastcore.nn._norm import run_norm
from fastcore.nn._region import without_metadata


class NormStep(NamedTuple):
    norm: nn.Module
    activation: nn.Module | None
    feeds_convolution: bool

    def __call__(self, input: Any) -> Any:
        return without_metadata(functools.partial(run_norm, *self), input)


def _flattened(modules: Iterable[Any]) -> Iterator[Any]:
    """The layers inside any Sequentials, without those that return their input."""
    for module in modules:
        kind = type(module)
        if kind is nn.Identity or (kind in DROPOUTS and (module.p == 0 or not module.training)):
            if not is_known(module):
                yield module
        elif module is not None and is_overridden(module) and is_sequential(kind) and is_known(module):
            yield from _flattened(module)
        else:
            yield module


def steps(modules: Iterable[Any]) -> Iterator[Any]:
    """What to call in turn. It is decided at each call, since hooks and dropout come and go."""
    pending = list(_flattened(modules))[::-1]

    def next_is(kinds: Any) -> bool:
        return bool(pending) and type(pending[-1]) in kinds and is_known(pending[-1])

    while pending:
        if next_is(NORMS) and is_overridden(pending[-1]):
            norm = pending.pop()
            activation = pending.pop() if next_is(ACTIVATIONS) else None
            yield NormStep(norm, activation, next_is(CONVOLUTIONS))
        else:
            yield pending.pop()


def run_chain(modules: Iterable[Any], input: Any) -> Any:
    for step in steps(modules):
        input = step(input)
    return input
