"""Optimizers and schedulers by name, and built from a configuration."""

from __future__ import annotations

import inspect
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import ModuleType
from typing import Any

import torch
from torch.optim.swa_utils import SWALR

from fastcore._config import ConfigError, choices, entries, lookup
from fastcore.optim import lr_scheduler
from fastcore.optim._adam import Adam, AdamW
from fastcore.optim._sgd import SGD

_NUMERAL = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?")


class Registry:
    """Classes by name."""

    def __init__(self, kind: str) -> None:
        self._kind = kind
        self._classes: dict[str, Any] = {}

    def register(self, obj: Any = None, *, name: str | None = None, replace: bool = False) -> Any:
        """Add a class under its own name or ``name``, as a call or a decorator. It returns the class."""
        if obj is None:
            return lambda obj: self.register(obj, name=name, replace=replace)
        name = name or obj.__name__
        held = self._classes.get(name, obj)
        if held is not obj and not replace:
            if inspect.isclass(held) and obj in held.__mro__:
                return obj  # torch's class, under a name that ours holds
            raise ValueError(f"{name!r} already names the {self._kind} {held!r}; pass replace=True or another name")
        self._classes[name] = obj
        return obj

    def get(self, name: str) -> Any:
        """The class of that name. An unknown one raises ``KeyError``, with the nearest matches."""
        if name not in self:
            raise ConfigError(f"there is no {self._kind} named {name!r}. {choices(name, self._classes)}")
        return self._classes[name]

    def __contains__(self, name: object) -> bool:
        return isinstance(name, str) and name in self._classes

    def __iter__(self) -> Iterator[tuple[str, Any]]:
        return iter(self._classes.items())

    def _fill(self, *classes: type) -> None:
        for cls in classes:
            self._classes.setdefault(cls.__name__, cls)


OPTIMIZER_REGISTRY = Registry("optimizer")
LR_SCHEDULER_REGISTRY = Registry("scheduler")


def _subclasses(module: ModuleType, base: type) -> list[type]:
    found = (value for name, value in vars(module).items() if not name.startswith("_"))
    return [cls for cls in found if inspect.isclass(cls) and issubclass(cls, base) and cls is not base]


def register_torch_optimizers() -> None:
    """Add torch's optimizers, with fastcore's under the names it implements. Importing has done this already."""
    OPTIMIZER_REGISTRY._fill(Adam, AdamW, SGD, *_subclasses(torch.optim, torch.optim.Optimizer))


def register_torch_lr_scheduler() -> None:
    """Add torch's schedulers, with fastcore's under the names it implements. Importing has done this already."""
    base = torch.optim.lr_scheduler.LRScheduler
    LR_SCHEDULER_REGISTRY._fill(*_subclasses(lr_scheduler, base), *_subclasses(torch.optim.lr_scheduler, base), SWALR)


def register_cosine_lr_scheduler() -> None:
    """Add ``CosineLR``. Importing has done this already."""
    LR_SCHEDULER_REGISTRY._fill(lr_scheduler.CosineLR)


register_torch_optimizers()
register_torch_lr_scheduler()


def build_optimizer(cfg: Any, params: Any = None) -> Any:
    """The class that ``cfg["solver"]["optimizer"]["name"]`` names, or with ``params`` an instance of it.

    The arguments are the section's ``args``, or its other keys. Text such as ``"1e-3"`` is read as a number.
    """
    return _build(OPTIMIZER_REGISTRY, cfg, "solver.optimizer", params)


def build_lr_scheduler(cfg: Any, optimizer: torch.optim.Optimizer | None = None) -> Any:
    """As :func:`build_optimizer`, from ``cfg["solver"]["lr_scheduler"]``."""
    return _build(LR_SCHEDULER_REGISTRY, cfg, "solver.lr_scheduler", optimizer)


def _build(registry: Registry, cfg: Any, path: str, first: Any) -> Any:
    name = lookup(cfg, f"{path}.name")
    try:
        cls = registry.get(name)
    except ConfigError as error:
        raise ConfigError(f"cfg.{path}.name: {error}") from None
    if first is None:
        return cls
    arguments = _arguments(cls, lookup(cfg, path), f"cfg.{path}")
    try:
        return cls(first, **arguments)
    except (TypeError, ValueError) as error:
        raise ConfigError(f"cfg.{path}: {name} could not be built with {arguments}: {error}") from error


def _arguments(cls: Callable[..., Any], section: Any, path: str) -> dict[str, Any]:
    parameters = list(inspect.signature(cls).parameters.values())[1:]
    known = {p.name: p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)}
    given = {key: value for key, value in entries(section, path).items() if key != "name"}
    if (args := given.pop("args", None)) is not None:
        # Beside `args`, a key that the class does not take is the user's own, such as an interval.
        args, given = entries(args, f"{path}.args"), {key: value for key, value in given.items() if key in known}
        for key in given.keys() & args.keys():
            if given[key] != args[key]:
                raise ConfigError(f"{path}.{key} is {given[key]!r} but {path}.args.{key} is {args[key]!r}; keep one")
        given, path = given | args, f"{path}.args"
    for key in given if all(p.kind != p.VAR_KEYWORD for p in parameters) else ():
        if key not in known:
            raise ConfigError(f"{path}.{key} is not an argument of {cls.__name__}. {choices(key, known)}")
    for key, parameter in known.items():
        if parameter.default is parameter.empty and key not in given:
            raise ConfigError(f"{path}.{key} is missing, and {cls.__name__} needs it")
    return {key: _numbers(value, str(known[key].annotation) if key in known else "") for key, value in given.items()}


def _numbers(value: Any, annotation: str) -> Any:
    """YAML reads 1e-3 as text."""
    if isinstance(value, str):
        wanted = set(re.findall(r"\w+", annotation))
        if "bool" in wanted and value.lower() in ("true", "false"):
            return value.lower() == "true"
        if "str" in wanted or not _NUMERAL.fullmatch(value.strip()):
            return value
        number = float(value)
        return int(number) if number.is_integer() and "int" in wanted and "float" not in wanted else number
    if isinstance(value, Sequence) and not isinstance(value, (bytes, Mapping)):
        items = [_numbers(item, annotation) for item in value]
        return tuple(items) if isinstance(value, tuple) or "tuple" in annotation else items
    return value
