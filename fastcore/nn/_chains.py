"""Runs modules that feed each other and nothing else, and fuses each norm among them with its activation."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from torch import nn

from fastcore._compat.module_calls import is_overridden
from fastcore.nn._convolution import run_with_shortcut
from fastcore.nn._known import (
    ACTIVATIONS,
    CONVOLUTIONS,
    DROPOUTS,
    NORMS,
    is_known,
    is_residual_unit,
    is_sequential,
)
from fastcore.nn._norm import Neighbours, run_norm
from fastcore.nn._region import without_metadata


class NormStep(NamedTuple):
    norm: nn.Module
    activation: nn.Module | None = None
    neighbours: Neighbours = Neighbours()

    def __call__(self, input: Any) -> Any:
        return without_metadata(functools.partial(run_norm, *self), input)


class ShortcutStep(NamedTuple):
    """A convolution whose input is added to its output."""

    convolution: nn.Module

    def __call__(self, input: Any) -> Any:
        return without_metadata(functools.partial(run_with_shortcut, self.convolution), input)


def shortcut_step(unit: Any) -> ShortcutStep | None:
    """The step that computes this module, if it is a ResidualUnit around one convolution, as a UNet's last is."""
    if not is_residual_unit(type(unit)) or type(unit.residual) is not nn.Identity or not is_known(unit.residual):
        return None
    layers = list(_flattened([unit.conv]))
    if len(layers) == 1 and _is_one_of(layers[0], CONVOLUTIONS) and is_overridden(layers[0]):
        return ShortcutStep(layers[0])
    return None


def _is_one_of(layer: Any, kinds: Any) -> bool:
    return type(layer) in kinds and is_known(layer)


def _flattened(modules: Iterable[Any]) -> Iterator[Any]:
    """The layers inside any Sequentials, without those that return their input."""
    for module in modules:
        kind = type(module)
        if kind is nn.Identity or (kind in DROPOUTS and (module.p == 0 or not module.training)):
            if not is_known(module):
                yield module
        elif module is None or not is_overridden(module) or not is_known(module):
            yield module
        elif is_sequential(kind):
            yield from _flattened(module)
        else:
            yield shortcut_step(module) or module


def steps(modules: Iterable[Any]) -> Iterator[Any]:
    """What to call in turn. It is decided at each call, since hooks and dropout come and go."""
    pending: list[Any] = [None, *reversed(list(_flattened(modules)))]
    step = None
    while len(pending) > 1:
        previous, step = step, pending.pop()
        if _is_one_of(step, NORMS) and is_overridden(step):
            activation = pending.pop() if _is_one_of(pending[-1], ACTIVATIONS) else None
            neighbours = Neighbours(
                follows_convolution=_is_one_of(previous, CONVOLUTIONS) or type(previous) is ShortcutStep,
                feeds_convolution=_is_one_of(pending[-1], CONVOLUTIONS),
                feeds_shortcut=type(pending[-1]) is ShortcutStep,
            )
            step = NormStep(step, activation, neighbours)
        yield step


def run_chain(modules: Iterable[Any], input: Any) -> Any:
    for step in steps(modules):
        input = step(input)
    return input
