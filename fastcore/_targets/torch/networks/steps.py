"""Runs the steps of a plan."""

from __future__ import annotations

import enum
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor

from fastcore._targets.torch.networks.known import WRAPPERS, path_of
from fastcore._tree import as_plain_tensor


class Role(enum.Enum):
    """What a step's function takes."""

    OURS = "a plain input, and the layers"
    STOCK = "nothing: the layer's `forward` runs"
    FOREIGN = "any input, and the layers"
    SUM = "any input, the shortcut, and the layers"
    NESTED = "all of the plan's modules, and any input"


OURS, STOCK, FOREIGN, SUM, NESTED = Role


class Step(NamedTuple):
    run: Any
    layers: tuple[int, ...]
    role: Role = OURS


def run_steps(steps: list[Step], modules: list[Any], input: Any, shortcut: Any = None) -> Any:
    for run, layers, role in steps:
        if role is STOCK:
            input = modules[layers[0]].forward(input)
        elif role is NESTED:
            input = run(modules, input)
        elif role is SUM:
            input = run(input, shortcut(), *map(modules.__getitem__, layers))
        elif type(input) is Tensor or role is FOREIGN:
            input = run(input, *map(modules.__getitem__, layers))
        else:
            input = on_plain_tensor(run, input, *map(modules.__getitem__, layers))
    return input


def wrapper_of(kind: type) -> Any:
    wrapper = WRAPPERS.get(path_of(kind))
    return wrapper if wrapper and not wrapper.upstream.reason else None


def on_plain_tensor(function: Callable[..., Any], input: Any, *rest: Any) -> Any:
    """A known module's result is a tensor, or a list or tuple of them."""
    if type(input) is Tensor or not (wrapper := wrapper_of(type(input))):
        return function(input, *rest)
    plain = as_plain_tensor(input)

    def wrapped(output: Tensor) -> Tensor:
        return input if output is plain else wrapper.wrap(output, input)

    result = function(plain, *rest)
    return type(result)(map(wrapped, result)) if isinstance(result, list | tuple) else wrapped(result)
