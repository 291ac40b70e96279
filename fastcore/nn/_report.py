"""`explain`: which layers of a model are replaced, and why the others are not."""

from __future__ import annotations

import copy
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from fastcore._compat.module_calls import has_hooks, is_compiled, is_overridden
from fastcore.nn import _convolution, _norm
from fastcore.nn._accelerate import checked, is_replaceable
from fastcore.nn._blocks import find_block
from fastcore.nn._chains import steps
from fastcore.nn._known import ACTIVATIONS, CONVOLUTIONS, NORMS, is_known, is_known_class, is_sequential
from fastcore.nn._region import current


@dataclass(frozen=True)
class LayerReport:
    """What :func:`accelerate` does with one layer.

    Args:
        name: the layer's name in ``named_modules()``.
        kind: the name of its class.
        replaced: whether fastcore runs it.
        reason: how it runs if it is replaced, and otherwise why it is left to torch.
    """

    name: str
    kind: str
    replaced: bool
    reason: str


@dataclass(frozen=True)
class ModelReport:
    """What :func:`explain` returns. It prints as a table.

    Args:
        layers: one entry for each module that has no children, in the order of ``named_modules()``.
    """

    layers: tuple[LayerReport, ...]

    def __str__(self) -> str:
        rows = [(row.name, row.kind, "replaced" if row.replaced else "left", row.reason) for row in self.layers]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
        return "\n".join([*lines, f"{sum(row.replaced for row in self.layers)} of {len(rows)} layers are replaced"])


def explain(model: nn.Module, *example_inputs: Any) -> ModelReport:
    """Report which layers of an accelerated model are replaced, and why the others are left to torch.

    Args:
        model: a module that :func:`accelerate` has changed. This call does not change it.
        example_inputs: arguments for the model, such as a (batch, channel, ...) tensor. If there are any, a copy of the
            model runs on them, and the report also has what depends on their shape, dtype and device.

    Returns:
        The report, which prints as a table.

    Example:
        >>> import torch
        >>> from fastcore.nn import accelerate, explain
        >>> model = torch.nn.Sequential(torch.nn.GroupNorm(2, 8), torch.nn.ReLU(), torch.nn.MaxPool3d(2))
        >>> print(explain(accelerate(model)))
        0  GroupNorm  replaced  fused with 1
        1  ReLU       replaced  fused with 0
        2  MaxPool3d  left      fastcore has no faster version of it
        2 of 3 layers are replaced
    """
    names = {module: name for name, module in checked(model).named_modules()}
    activations = _fused_activations(model)
    observed = _observe(model, example_inputs) if example_inputs else None
    verdicts: dict[nn.Module, tuple[bool, str]] = {}
    for layer in filter(is_replaceable, names):
        activation = activations.get(layer)
        details = ["convolution op" if type(layer) in CONVOLUTIONS else "without an activation"]
        details = details if activation is None else [f"fused with {names[activation]}"]
        reason = _why_left(layer) or _unsupported_options(layer, activation)
        if not reason and observed is not None:
            replaced, detail = observed.get(names[layer], (False, "fastcore was not called for it with these inputs"))
            reason = None if replaced else detail
            details = [detail] if type(layer) in CONVOLUTIONS else [*details, detail]
        verdicts[layer] = (not reason, reason or ", ".join(details))
    for activation in dict.fromkeys(activations.values()):
        if norms := [names[norm] for norm in activations if activations[norm] is activation and verdicts[norm][0]]:
            verdicts[activation] = (True, f"fused with {', '.join(norms)}")
    return ModelReport(
        tuple(
            LayerReport(name, type(layer).__name__, *verdicts.get(layer, (False, _why_left(layer) or "")))
            for layer, name in names.items()
            if isinstance(layer, (*CONVOLUTIONS, *NORMS)) or next(layer.children(), None) is None
        )
    )


def _fused_activations(model: nn.Module) -> dict[nn.Module, nn.Module]:
    """The activation that each norm is now fused with."""
    pairs: dict[nn.Module, nn.Module] = {}
    for module in model.modules():
        if is_overridden(module) and is_known(module):
            block = find_block(type(module))
            chain: Any = block.layers(module) if block else module if is_sequential(type(module)) else ()
            pairs |= {step[0]: step[1] for function, step in steps(chain) if function is _norm.run_norm and step[1]}
    return pairs


def _observe(model: nn.Module, inputs: tuple[Any, ...]) -> dict[str, tuple[bool, str]]:
    """How each layer ran, by name. A forward pass changes running statistics and draws random numbers, so not these."""
    # The parameters are shared: they may be large, and a forward pass leaves them alone. Lazy ones are copied.
    shared: dict[int, Any] = {id(p): p for p in model.parameters() if type(p) is nn.Parameter}
    # Some models keep outputs of their last call, and torch cannot copy a tensor that has a graph.
    for module in model.modules():
        for value in vars(module).values():
            held = value if isinstance(value, list | tuple) else [value]
            shared |= {id(each): each for each in held if isinstance(each, torch.Tensor) and not each.is_leaf}
    twin, observed = copy.deepcopy(model, shared), {}
    names = {module: name for name, module in twin.named_modules()}
    devices = list({p.device for p in model.parameters() if p.is_cuda})
    current.note = lambda layer, replaced, detail: observed.update({names.get(layer, ""): (replaced, detail)})
    try:
        with torch.random.fork_rng(devices):
            twin(*inputs)
    finally:
        current.note = None
    return observed


def _unsupported_options(layer: Any, activation: nn.Module | None) -> str | None:
    if type(layer) in CONVOLUTIONS:
        return _convolution.unsupported_options(layer, layer.weight)
    return _norm.unsupported_options(layer, activation)


def _why_left(layer: nn.Module) -> str | None:
    kind = type(layer)
    if isinstance(layer, nn.modules.lazy.LazyModuleMixin):
        return "it is lazy: run the model once, and call accelerate again"
    if not is_replaceable(layer) and kind not in ACTIVATIONS:
        is_subclass = isinstance(layer, (*CONVOLUTIONS, *NORMS, *ACTIVATIONS))
        return (
            "it is a subclass, which may compute something else"
            if is_subclass
            else "fastcore has no faster version of it"
        )
    if has_hooks(layer):
        return "it has hooks"
    if is_compiled(layer):
        return "it is compiled"
    if "forward" in vars(layer) or not is_known_class(kind):
        return "its forward is overridden"
    if kind in ACTIVATIONS:
        return "it does not directly follow a replaced norm, in a Sequential or a known block without hooks"
    return None if is_overridden(layer) else "accelerate has not been called on it"
