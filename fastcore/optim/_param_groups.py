"""Splits a model's parameters into groups for an optimizer. Each parameter lands in exactly one."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn

from fastcore._compat.modules import COMPILED_CHILD, BatchOrInstanceNormBase, ConvolutionBase

Groups = list[dict[str, Any]]

_LINEAR_LAYERS = (ConvolutionBase, nn.Linear, nn.Bilinear)
_NO_DECAY_LAYERS = (BatchOrInstanceNormBase, nn.LayerNorm, nn.GroupNorm, nn.RMSNorm, nn.PReLU)
# Many models define their own normalisation, such as LayerNorm2d or T5LayerNorm, derived from nn.Module alone.
_NORM_NAME = re.compile(r"(Batch|Instance|Layer|Group|RMS)Norm(\d[dD])?$")


def param_group_no_wd(model: nn.Module) -> tuple[Groups, dict[str, int]]:
    """Split a model's parameters into those that get weight decay and those that do not.

    Args:
        model: the model, which may be inside parallel or ``torch.compile`` wrappers.

    Returns:
        Two parameter groups, and the number of parameters in the second by kind, such as ``"Conv2d.bias"``. The second
        has ``weight_decay=0.0``, and holds the biases of convolutions and linear layers, and all parameters of
        normalisation layers and PReLU.

    Example:
        >>> from torch import nn
        >>> from fastcore.optim import param_group_no_wd
        >>> groups, counts = param_group_no_wd(nn.Sequential(nn.Conv2d(1, 4, 3), nn.BatchNorm2d(4)))
        >>> [len(group["params"]) for group in groups], counts["Conv2d.bias"]
        ([1, 3], 1)
    """
    no_decay: dict[Tensor, str] = {}
    for module in model.modules():
        kind = type(module).__name__
        exempts_all = isinstance(module, _NO_DECAY_LAYERS) or _NORM_NAME.search(kind)
        for name, param in module.named_parameters(recurse=False):
            if exempts_all or (name == "bias" and isinstance(module, _LINEAR_LAYERS)):
                no_decay.setdefault(param, f"{kind}.{name}")
    undecayed, rest = _split(model, no_decay)
    return [rest, undecayed | {"weight_decay": 0.0}], Counter(no_decay.values())


def param_group_fc(model: nn.Module) -> Groups:
    """Separate the weight of a classifier's last layer from its other parameters.

    Args:
        model: has a layer named ``logits``. It may be inside parallel or ``torch.compile`` wrappers.

    Returns:
        Two parameter groups: that layer's weight, and the rest.
    """
    layer = _child(model, "logits")
    # With weight_norm or a parametrization, the weight is computed from parameters named after it.
    weights = [p for name, p in layer.named_parameters() if re.match(r"(parametrizations\.)?weight", name)]
    if not weights:
        raise AttributeError(f"the model's logits layer, a {type(layer).__name__}, has no weight of its own")
    return _split(model, weights)


def param_group_multitask(model: nn.Module) -> Groups:
    """Group the parameters of a multi-task model by part.

    Args:
        model: has ``backbone_module``, ``neck_module`` and ``decoder_module``. It may be inside parallel or
            ``torch.compile`` wrappers.

    Returns:
        A parameter group for each of the three, and a fourth for any other parameters.
    """
    parts = (_child(model, f"{name}_module").parameters() for name in ("backbone", "neck", "decoder"))
    *groups, rest = _split(model, *parts)
    return [*groups, rest] if rest["params"] else groups


def _split(model: nn.Module, *parts: Iterable[Tensor]) -> Groups:
    """A group for each part and one for the rest. A shared parameter goes to the first that has it."""
    owners: dict[Tensor, int] = {}
    for index, part in enumerate((*parts, model.parameters())):
        for param in part:
            owners.setdefault(param, index)
    return [{"params": [p for p, owner in owners.items() if owner == index]} for index in range(len(parts) + 1)]


def _child(model: nn.Module, name: str) -> nn.Module:
    """A child of the model, which may be inside parallel or compiled wrappers."""
    while not isinstance(part := getattr(model, name, None), nn.Module):
        if not isinstance(inner := getattr(model, COMPILED_CHILD, getattr(model, "module", None)), nn.Module):
            children = ", ".join(child for child, _ in model.named_children()) or "none"
            raise AttributeError(f"{type(model).__name__} has no layer named {name!r}; its layers are: {children}")
        model = inner
    return part
