"""Reads a user's configuration: nested mappings, namespaces and dataclasses, in any mix."""

from __future__ import annotations

import dataclasses
import difflib
import inspect
import math
from collections.abc import Iterable, Mapping
from typing import Any

_REQUIRED: Any = object()
_NOT_SECTIONS = (type(None), str, bytes, int, float, list, tuple)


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
    if isinstance(section, _NOT_SECTIONS):
        raise ConfigError(f"{path} must be a section with keys; got {section!r}")
    found = {name: getattr(section, name) for name in dir(section) if not name.startswith("_")}
    own = {} if isinstance(section, type) else getattr(section, "__dict__", {})
    # Methods are not settings, but a transform or a function that was assigned is one.
    return {name: value for name, value in found.items() if name in own or not inspect.isroutine(value)}


def lookup(cfg: Any, path: str, default: Any = _REQUIRED) -> Any:
    """The value at a dotted path, such as "optim.lr". Without a `default`, a missing key raises ConfigError."""
    value, walked = cfg, "cfg"
    for key in path.split("."):
        if isinstance(value, Mapping) and key in value:
            value = value[key]
        elif not isinstance(value, (Mapping, *_NOT_SECTIONS)) and hasattr(value, key):
            value = getattr(value, key)  # also a dataclass's properties, and what was assigned to it later
        elif default is not _REQUIRED:
            return default
        else:
            found = entries(value, walked)
            raise ConfigError(f"cfg.{path} is missing: {walked} has no key {key!r}. {choices(key, found, 'It has')}")
        walked = f"{walked}.{key}"
    return value


def number(cfg: Any, path: str, minimum: float = 0, maximum: float = math.inf) -> float:
    """A finite number in a range. Text is accepted, since YAML reads 1e-3 as a string."""
    given = lookup(cfg, path)
    value = _as_float(given)
    if not (math.isfinite(value) and minimum <= value <= maximum):
        bounds = f"of at least {minimum}" if math.isinf(maximum) else f"from {minimum} to {maximum}"
        raise ConfigError(f"cfg.{path} must be a number {bounds}; got {given!r}")
    return value


def integer(cfg: Any, path: str, minimum: int = 1) -> int:
    """An integer of at least `minimum`."""
    given = lookup(cfg, path)
    value = _as_float(given)
    if not (value.is_integer() and value >= minimum):
        raise ConfigError(f"cfg.{path} must be a whole number of at least {minimum}; got {given!r}")
    return int(value)


def flag(cfg: Any, path: str, default: Any = _REQUIRED) -> bool:
    """A boolean, given as true, false, 1 or 0."""
    given = lookup(cfg, path, default)
    if str(given).lower() not in ("true", "false", "1", "0"):
        raise ConfigError(f"cfg.{path} must be true or false; got {given!r}")
    return str(given).lower() in ("true", "1")


def one_of(cfg: Any, path: str, valid: tuple[str, ...]) -> str:
    """One of the lower-case names in `valid`. The user may write it in any case."""
    try:
        given = lookup(cfg, path)
    except ConfigError as error:
        raise ConfigError(f"{error}. Set it to one of: {', '.join(valid)}") from None
    if not isinstance(given, str) or given.lower() not in valid:
        raise ConfigError(f"cfg.{path} is {given!r}, which is not known. {choices(given, valid)}")
    return given.lower()


def choices(given: Any, valid: Iterable[Any], lead: str = "The choices are") -> str:
    """The part of an error message that suggests names close to `given`, and lists all valid ones."""
    names = sorted(map(str, valid))
    lowered = {name.lower(): name for name in names}
    near = [repr(lowered[name]) for name in difflib.get_close_matches(str(given).lower(), lowered)]
    return (f"Did you mean {' or '.join(near)}? " if near else "") + f"{lead}: {', '.join(names) or 'nothing'}"


def _as_float(value: Any) -> float:
    try:
        return math.nan if isinstance(value, bool) else float(value)
    except (TypeError, ValueError):
        return math.nan
