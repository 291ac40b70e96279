"""Makes the names of a model's weights independent of its parallel and `torch.compile` wrappers."""

from __future__ import annotations

from collections import Counter, OrderedDict
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from torch import nn

from fastcore._compat.modules import COMPILED_CHILD, layer_versions, set_layer_versions
from fastcore.training._modules import unwrap_model


def unwrapped_state_dict(model: nn.Module) -> dict[str, Any]:
    """The `state_dict` that the model would have if neither it nor any of its parts were compiled."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module; got a {type(model).__name__}")
    return _rename_keys(unwrap_model(model).state_dict(), lambda key: _without_wrappers(key, COMPILED_CHILD))


def match_weight_names(saved: Mapping[str, Any], model_state: Mapping[str, Any]) -> dict[str, Any]:
    """Rename saved weights to the keys of `model_state`, where the two differ only by wrappers."""
    saved = _rename_keys(saved, lambda key: _without_wrappers(key, COMPILED_CHILD))
    # A model may have a layer that is really called "module", so a name is changed only if it does not fit.
    while saved and not saved.keys() <= model_state.keys() and all(key.startswith("module.") for key in saved):
        saved = _rename_keys(saved, lambda key: "" if key == "module" else key.removeprefix("module."))
    names = _pair_names(saved, model_state)
    layers = _pair_names(layer_versions(saved) or (), layer_versions(model_state) or ())
    return _rename_keys(saved, lambda key: names.get(key) or layers.get(key, key))


def _pair_names(saved: Iterable[str], model_state: Iterable[str]) -> dict[str, str]:
    """Map each saved name to the model's name that equals it apart from wrappers, if there is exactly one."""
    saved_names, model_names = _by_unwrapped_name(saved), _by_unwrapped_name(model_state)
    return {key: model_names[unwrapped] for unwrapped, key in saved_names.items() if unwrapped in model_names}


def _by_unwrapped_name(keys: Iterable[str]) -> dict[str, str]:
    unwrapped = {key: _without_wrappers(key, COMPILED_CHILD, "module") for key in keys}
    counts = Counter(unwrapped.values())
    return {name: key for key, name in unwrapped.items() if counts[name] == 1}


def _without_wrappers(key: str, *wrappers: str) -> str:
    return ".".join(part for part in key.split(".") if part not in wrappers)


def _rename_keys(state: Mapping[str, Any], rename: Callable[[str], str]) -> dict[str, Any]:
    result = OrderedDict((rename(key), value) for key, value in state.items())
    if (versions := layer_versions(state)) is not None:
        # A wrapper and its layer get one name. The wrapper comes first, so the layer's version is the one kept.
        set_layer_versions(result, OrderedDict((rename(key), value) for key, value in versions.items()))
    return result
