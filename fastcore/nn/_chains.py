"""Runs modules that feed each other and nothing else, and fuses each norm among them with its activation.

The steps are worked out at each call, since hooks and dropout come and go. So the loops here make few calls.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from typing import Any

from torch import Tensor, nn

from fastcore._compat.module_calls import is_overridden
from fastcore.nn._convolution import run_convolution, run_with_shortcut
from fastcore.nn._known import ACTIVATIONS, CONVOLUTIONS, DROPOUTS, NORMS, is_known, is_residual_unit, is_sequential
from fastcore.nn._norm import run_norm
from fastcore.nn._region import current, without_metadata

# The function that runs a layer, or None to call the layer itself; and what the function takes before the input.
Step = tuple[Callable[..., Tensor] | None, tuple[Any, ...]]

_CONVOLVING = (run_convolution, run_with_shortcut)
_NO_STEP: Step = (None, (None,))


def _run_activation(activation: nn.Module, input: Tensor) -> Tensor:
    return activation.forward(input)


def _flatten(modules: Iterable[Any], all_known: bool, found: list[Step]) -> list[Step]:
    """Append the layers inside any Sequentials, without those that return their input."""
    for module in modules:
        kind = type(module)
        if module is None or not (all_known or is_known(module)):
            found.append((None, (module,)))
        elif kind in ACTIVATIONS:
            found.append((_run_activation, (module,)))
        elif kind is nn.Identity or (kind in DROPOUTS and (module.p == 0 or not module.training)):
            continue
        elif not is_overridden(module):
            found.append((None, (module,)))
        elif kind in NORMS:
            found.append((run_norm, (module,)))
        elif kind in CONVOLUTIONS:
            found.append((run_convolution, (module,)))
        elif is_sequential(kind):
            _flatten(module, all_known, found)
        elif convolution := convolution_inside_shortcut(module):
            found.append((run_with_shortcut, (convolution,)))
        else:
            found.append((None, (module,)))
    return found


def convolution_inside_shortcut(unit: Any) -> nn.Module | None:
    """If this known module is a ResidualUnit around nothing but a convolution, as a UNet's last is: that layer."""
    if not is_residual_unit(type(unit)) or type(unit.residual) is not nn.Identity:
        return None
    match _flatten([unit.residual, unit.conv], current.region is not None, []):
        case [(function, (layer,))] if function is run_convolution:
            return layer
    return None


def steps(modules: Iterable[Any]) -> list[Step]:
    """What to run in turn. A norm's step has its activation, and what is known of the steps on either side."""
    pending = [_NO_STEP, *reversed(_flatten(modules, current.region is not None, []))]
    found = [_NO_STEP]
    while len(pending) > 1:
        function, arguments = pending.pop()
        if function is run_norm:
            activation = pending.pop()[1][0] if pending[-1][0] is _run_activation else None
            before, after = found[-1][0], pending[-1][0]
            arguments = (
                *arguments,
                activation,
                (before in _CONVOLVING, after in _CONVOLVING, after is run_convolution),
            )
        found.append((function, arguments))
    return found[1:]


def run_chain(modules: Iterable[Any], input: Any) -> Any:
    for function, arguments in steps(modules):
        if function is None:
            input = arguments[0](input)
        elif type(input) is Tensor:
            input = function(*arguments, input)
        else:
            input = without_metadata(functools.partial(function, *arguments), input)
    return input
