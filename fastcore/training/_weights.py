"""Names a model's weights the same way, whatever wraps the model."""

from __future__ import annotations

from collections import Counter, OrderedDict
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from torch import nn

from fastcore.training._modules import unwrapped


def weights_of(model: nn.Module) -> dict[str, Any]:
    """The `state_dict` that the model would have if neither it nor any of its parts were compiled."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module; got a {type(model).__name__}")
    return _renamed(unwrapped(model).state_dict(), lambda key: _without(key, "_orig_mod"))


def fitted(saved: Mapping[str, Any], own: Mapping[str, Any]) -> dict[str, Any]:
    """Saved weights under the names in `own`, where only wrappers make the difference."""
    saved = _renamed(saved, lambda key: _without(key, "_orig_mod"))
    # A model may have a layer that is really called "module", so a name is changed only if it does not fit.
    while saved and not saved.keys() <= own.keys() and all(key.startswith("module.") for key in saved):
        saved = _renamed(saved, lambda key: "" if key == "module" else key.removeprefix("module."))
    names = _matches(saved, own)
    layers = _matches(getattr(saved, "_metadata", ()), getattr(own, "_metadata", ()))
    return _renamed(saved, lambda key: names.get(key) or layers.get(key, key))


def _matches(saved: Iterable[str], own: Iterable[str]) -> dict[str, str]:
    theirs, ours = _by_bare_name(saved), _by_bare_name(own)
    return {key: ours[bare] for bare, key in theirs.items() if bare in ours}


def _by_bare_name(keys: Iterable[str]) -> dict[str, str]:
    bare = {key: _without(key, "_orig_mod", "module") for key in keys}
    counts = Counter(bare.values())
    return {name: key for key, name in bare.items() if counts[name] == 1}


def _without(key: str, *wrappers: str) -> str:
    return ".".join(part for part in key.split(".") if part not in wrappers)


def _renamed(state: Mapping[str, Any], rename: Callable[[str], str]) -> dict[str, Any]:
    result = OrderedDict((rename(key), value) for key, value in state.items())
    if hasattr(state, "_metadata"):  # a wrapper comes before its layer, so the layer's version is the one kept
        vars(result)["_metadata"] = OrderedDict((rename(key), value) for key, value in state._metadata.items())
    return result
