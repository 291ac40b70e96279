"""Splits a model's parameters into groups for an optimizer. Each parameter lands in exactly one."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn

Groups = list[dict[str, Any]]

_BIASED = (nn.modules.conv._ConvNd, nn.Linear, nn.Bilinear)
_UNDECAYED = (nn.modules.batchnorm._NormBase, nn.LayerNorm, nn.GroupNorm, nn.RMSNorm, nn.PReLU)
# Many models bring their own, such as LayerNorm2d or T5LayerNorm, derived from nn.Module alone.
_NORM_NAME = re.compile(r"(Batch|Instance|Layer|Group|RMS)Norm(\d[dD])?$")


def param_group_no_wd(model: nn.Module) -> tuple[Groups, dict[str, int]]:
    """Two groups, the second without weight decay, and a count of what went into it, such as ``"Conv2d.bias"``.

    The second holds the biases of convolutions and linear layers, and all parameters of normalisation layers and
    PReLU.
    """
    spared: dict[Tensor, str] = {}
    for module in model.modules():
        kind = type(module).__name__
        whole = isinstance(module, _UNDECAYED) or _NORM_NAME.search(kind)
        for name, param in module.named_parameters(recurse=False):
            if whole or (name == "bias" and isinstance(module, _BIASED)):
                spared.setdefault(param, f"{kind}.{name}")
    undecayed, rest = _split(model, spared)
    return [rest, undecayed | {"weight_decay": 0.0}], Counter(spared.values())


def param_group_fc(model: nn.Module) -> Groups:
    """Two groups: the weight of the model's ``logits`` layer, then the rest."""
    layer = _part(model, "logits")
    # With weight_norm or a parametrization, the weight is computed from parameters named after it.
    weights = [p for name, p in layer.named_parameters() if re.match(r"(parametrizations\.)?weight", name)]
    if not weights:
        raise AttributeError(f"the model's logits layer, a {type(layer).__name__}, has no weight of its own")
    return _split(model, weights)


def param_group_multitask(model: nn.Module) -> Groups:
    """Groups for ``backbone_module``, ``neck_module`` and ``decoder_module``, and one for the rest if there is any."""
    parts = (_part(model, f"{name}_module").parameters() for name in ("backbone", "neck", "decoder"))
    *groups, rest = _split(model, *parts)
    return [*groups, rest] if rest["params"] else groups


def _split(model: nn.Module, *parts: Iterable[Tensor]) -> Groups:
    """A group for each part and one for the rest. A shared parameter goes to the first that has it."""
    owners: dict[Tensor, int] = {}
    for index, part in enumerate((*parts, model.parameters())):
        for param in part:
            owners.setdefault(param, index)
    return [{"params": [p for p, owner in owners.items() if owner == index]} for index in range(len(parts) + 1)]


def _part(model: nn.Module, name: str) -> nn.Module:
    """A child of the model, which may be inside parallel or compiled wrappers."""
    while not isinstance(part := getattr(model, name, None), nn.Module):
        if not isinstance(inner := getattr(model, "_orig_mod", getattr(model, "module", None)), nn.Module):
            children = ", ".join(child for child, _ in model.named_children()) or "none"
            raise AttributeError(f"{type(model).__name__} has no layer named {name!r}; its layers are: {children}")
        model = inner
    return part
