"""The private names of torch's layers, of `torch.compile`'s wrapper, and of a module's `state_dict`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm, _NormBase
from torch.nn.modules.conv import _ConvNd

BatchNormBase = _BatchNorm  # of every batch norm, lazy and synchronised ones included
BatchOrInstanceNormBase = _NormBase
ConvolutionBase = _ConvNd  # of every convolution, transposed and lazy ones included

COMPILED_CHILD = "_orig_mod"  # the child under which `torch.compile(model)` holds the model; it shows in weight names
EXTRA_STATE_SUFFIX = "_extra_state"  # ends the key under which a state dict holds a layer's `get_extra_state()`


def compiled_original(model: object) -> nn.Module | None:
    """The model that `torch.compile` wrapped to make `model`, or None if `model` is not such a wrapper."""
    return getattr(model, "_modules", {}).get(COMPILED_CHILD)


def layer_versions(state_dict: Mapping[str, Any]) -> Mapping[str, Any] | None:
    """The version of each layer, by its name, that torch attaches to a state dict and reads when loading it."""
    return getattr(state_dict, "_metadata", None)


def set_layer_versions(state_dict: Any, versions: Mapping[str, Any]) -> None:
    """`state_dict` must be an `OrderedDict`, since a plain dict takes no attributes."""
    state_dict._metadata = versions
