"""Reads a user's configuration: nested mappings, namespaces and dataclasses, in any mix."""

from __future__ import annotations

import dataclasses
import difflib
from collections.abc import Iterable, Mapping
from typing import Any


class ConfigError(KeyError, ValueError):
    """A key or name is missing or invalid."""

    def __str__(self) -> str:
        return str(self.args[0])  # KeyError would quote it


def entries(section: Any, path: str) -> dict[str, Any]:
    """A section's keys and values."""
    if isinstance(section, Mapping):
        return dict(section)
    if dataclasses.is_dataclass(section):
        return {field.name: getattr(section, field.name) for field in dataclasses.fields(section)}
    if section is None or isinstance(section, (str, bytes, int, float, list, tuple)):
        raise ConfigError(f"{path} must be a section with keys; got {section!r}")
    found = {name: getattr(section, name) for name in dir(section) if not name.startswith("_")}
    return {name: value for name, value in found.items() if isinstance(value, type) or not callable(value)}


def lookup(cfg: Any, path: str) -> Any:
    """The value at a dotted path."""
    value, walked = cfg, "cfg"
    for key in path.split("."):
        found = entries(value, walked)
        if key not in found:
            raise ConfigError(f"cfg.{path} is missing: {walked} has no key {key!r}. {choices(key, found, 'It has')}")
        value, walked = found[key], f"{walked}.{key}"
    return value


def choices(given: Any, valid: Iterable[Any], lead: str = "The choices are") -> str:
    """The nearest matches to a wrong name, and all the right ones."""
    names = sorted(map(str, valid))
    lowered = {name.lower(): name for name in names}
    near = [repr(lowered[name]) for name in difflib.get_close_matches(str(given).lower(), lowered)]
    return (f"Did you mean {' or '.join(near)}? " if near else "") + f"{lead}: {', '.join(names) or 'nothing'}"
