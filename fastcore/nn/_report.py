"""`explain`: which layers of a model are replaced, and why the others are not."""

from __future__ import annotations

import copy
import inspect
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from fastcore._compat.module_calls import WHY_HOOKS_ARE_HIDDEN, is_compiled
from fastcore._ops.convolution.cpu import why_not_grouped
from fastcore._targets.torch.networks import convolution, norm, plan, tokens
from fastcore._targets.torch.networks.calls import run_network
from fastcore._targets.torch.networks.known import ACTIVATIONS, CONVOLUTIONS, NORMS, activation_of, known
from fastcore._targets.torch.networks.state import Call
from fastcore.nn._accelerate import checked, is_accelerated

_REPLACEABLE: tuple[type[nn.Module], ...] = (*CONVOLUTIONS, *NORMS)
_RESAMPLING = (nn.MaxPool2d, nn.MaxPool3d, nn.AvgPool2d, nn.AvgPool3d, nn.Upsample)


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
        notes: the classes that are not fused, since their installed code is not code that fastcore was compared with.
    """

    layers: tuple[LayerReport, ...]
    notes: tuple[str, ...] = ()

    def __str__(self) -> str:
        rows = [(row.name, row.kind, "replaced" if row.replaced else "left", row.reason) for row in self.layers]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
        total = f"{sum(row.replaced for row in self.layers)} of {len(rows)} layers are replaced"
        return "\n".join([*lines, *self.notes, total])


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
        >>> model = torch.nn.Sequential(torch.nn.GroupNorm(2, 8), torch.nn.ReLU(), torch.nn.Softmax(1))
        >>> print(explain(accelerate(model)))
        0  GroupNorm  replaced  fused with 1
        1  ReLU       replaced  fused with 0
        2  Softmax    left      fastcore has no faster version of it
        2 of 3 layers are replaced
    """
    names = {module: name for name, module in checked(model).named_modules()}
    notes: set[str] = set()
    activations = _fused_activations(model, notes)
    observed = _Observer(model, example_inputs).found if example_inputs and any(map(is_accelerated, names)) else None
    # Any module may call an op itself, as TorchScript's do.
    verdicts = {module: observed[name] for module, name in names.items() if observed and name in observed}
    if observed is None and is_accelerated(model):
        verdicts |= {each: (True, "pooling and upsampling op") for each in names if isinstance(each, _RESAMPLING)}
    for layer in (layer for layer in names if isinstance(layer, _REPLACEABLE)):
        activation, is_convolution = activations.get(layer), isinstance(layer, CONVOLUTIONS)
        details = ["convolution op" if is_convolution else "without an activation"]
        details = details if activation is None else [f"fused with {names[activation]}"]
        reason = _why_left(layer) or _unsupported_options(layer, activation)
        if not reason and observed is not None:
            replaced, detail = observed.get(names[layer], (False, "fastcore was not called for it with these inputs"))
            reason = None if replaced else detail
            details = [detail] if is_convolution else [*details, detail]
        verdicts[layer] = (not reason, reason or ", ".join(details))
    if is_accelerated(model):
        known_verdicts = {layer: verdict for layer in names if (verdict := _transformer_verdict(layer))}
        verdicts = {layer: v for layer, v in known_verdicts.items() if observed is None or not v[0]} | verdicts
    for activation in dict.fromkeys(activations.values()):
        if norms := [names[each] for each in activations if activations[each] is activation and verdicts[each][0]]:
            verdicts[activation] = (True, f"fused with {', '.join(norms)}")
    rows = (
        LayerReport(name, type(layer).__name__, *verdicts.get(layer, (False, _why_left(layer) or "")))
        for layer, name in names.items()
        if layer in verdicts or next(layer.children(), None) is None
    )
    return ModelReport(tuple(rows), tuple(sorted(notes)))


def _fused_activations(model: nn.Module, notes: set[str]) -> dict[nn.Module, nn.Module]:
    """The activation that each norm is now fused with."""
    pairs: dict[nn.Module, nn.Module] = {}
    is_on_cpu = all(parameter.is_cpu for parameter in model.parameters())
    for _, module in model.named_modules():
        if is_accelerated(module) and not WHY_HOOKS_ARE_HIDDEN:
            with torch.enable_grad():  # in prediction, a norm may share its step with a convolution
                found, modules, _ = plan.read(module, notes)
            for step in (step for step in found.own_steps() if len(step.layers) > 1):
                first, second, *dropout = (modules[place] for place in step.layers)
                if type(first) in NORMS and all(norm.fuses_across(each, is_on_cpu) for each in dropout):
                    pairs[first] = second
    return {layer: activation for layer, activation in pairs.items() if norm.fusion_of(activation, is_on_cpu)}


class _Observer(Call):
    """Finds how each layer runs. A forward pass changes running statistics and draws random numbers, so not these."""

    def __init__(self, model: nn.Module, inputs: tuple[Any, ...]) -> None:
        super().__init__()
        # The parameters are shared: they may be large, and a forward pass leaves them alone. Lazy ones are copied.
        shared: dict[int, Any] = {id(p): p for p in model.parameters() if type(p) is nn.Parameter}
        # Some models keep outputs of their last call, and torch cannot copy a tensor that has a graph.
        for _, module in model.named_modules():
            for value in vars(module).values():
                held = value if isinstance(value, list | tuple) else [value]
                shared |= {id(each): each for each in held if isinstance(each, torch.Tensor) and not each.is_leaf}
        twin = copy.deepcopy(model, shared)
        self.names = {id(module): name for name, module in twin.named_modules()}
        self.found: dict[str, tuple[bool, str]] = {}
        with torch.random.fork_rng(list({p.device for p in model.parameters() if p.is_cuda})):
            run_network(self, twin, twin, inputs, {})

    def note(self, kind: str, is_replaced: bool, text: str) -> None:
        """An op does not know its layer. That is the nearest `self`, or a plan's `layer`, among the callers."""
        frame = inspect.currentframe()
        while frame and not (found := self.names.keys() & {id(frame.f_locals.get(n)) for n in ("self", "layer")}):
            frame = frame.f_back
        if found:
            self.found[self.names[found.pop()]] = is_replaced, text


def _unsupported_options(layer: Any, activation: nn.Module | None) -> str | None:
    if not isinstance(layer, CONVOLUTIONS):
        return norm.why_not_state(*norm.state_of(layer, activation))
    if not all(parameter.is_cpu for parameter in layer.parameters()):
        return convolution.ONLY_ON_THE_CPU
    is_depthwise = layer.groups == layer.in_channels == layer.out_channels
    channels = layer.in_channels, layer.out_channels
    return None if is_depthwise else why_not_grouped(layer.groups, min(channels), max(layer.kernel_size))


def _transformer_verdict(layer: nn.Module) -> tuple[bool, str] | None:
    """What is known of an attention block, a linear layer or a layer norm without its input."""
    if (entry := known(type(layer))) and entry.replacement:
        reason, text = entry.upstream.reason, "attention that stores no scores, if its options allow"
    elif isinstance(layer, nn.Linear):
        reason, text = tokens.why_no_products(), "matrix product"
    elif isinstance(layer, nn.LayerNorm):
        reason, text = tokens.why_not_normalized(layer.normalized_shape), "layer norm op"
    else:
        return None
    reason = reason if all(parameter.is_cpu for parameter in layer.parameters()) else tokens.ONLY_FLOAT32_ON_THE_CPU
    return not reason, reason or text


def _why_left(layer: nn.Module) -> str | None:
    if isinstance(layer, nn.modules.lazy.LazyModuleMixin):
        return "it is lazy: run the model once"
    if is_compiled(layer):
        return "it is compiled"
    if isinstance(layer, tuple(ACTIVATIONS)) or activation_of(type(layer)):
        return "it does not directly follow a replaced norm, in a Sequential or a known block, or it has your own code"
    if isinstance(layer, _RESAMPLING):
        return "fastcore was not called for it, or has no faster version of its mode"
    if not isinstance(layer, _REPLACEABLE):
        return "fastcore has no faster version of it"
    return None if is_accelerated(layer) else "accelerate has not been called on it"
