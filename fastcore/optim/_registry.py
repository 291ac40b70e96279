"""Registries of optimizer and scheduler classes, and builders that read a configuration."""

from __future__ import annotations

import inspect
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import ModuleType
from typing import Any

import torch
from torch.optim.lr_scheduler import LRScheduler
from torch.optim.swa_utils import SWALR

from fastcore._config import ConfigError, choices, entries, lookup
from fastcore.optim import lr_scheduler
from fastcore.optim._adam import Adam, AdamW
from fastcore.optim._sgd import SGD

_NUMBER_PATTERN = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?")


class Registry:
    """Maps names to classes.

    Args:
        kind: what the classes are, such as ``"optimizer"``, for error messages.
    """

    def __init__(self, kind: str) -> None:
        self._kind = kind
        self._classes: dict[str, Any] = {}

    def register(self, obj: Any = None, *, name: str | None = None, replace: bool = False) -> Any:
        """Add a class, as a call or as a decorator.

        Args:
            obj: the class. Leave it out to get a decorator.
            name: the name to register it under. By default, the class's own.
            replace: allow a name that is in use, which otherwise raises ``ValueError``.

        Returns:
            The class, or the decorator.
        """
        if obj is None:
            return lambda obj: self.register(obj, name=name, replace=replace)
        name = name or obj.__name__
        existing = self._classes.get(name, obj)
        if existing is not obj and not replace:
            if inspect.isclass(existing) and obj in existing.__mro__:
                return obj  # such as torch's Adam, whose name fastcore's subclass keeps
            raise ValueError(f"{name!r} already names the {self._kind} {existing!r}; pass replace=True or another name")
        self._classes[name] = obj
        return obj

    def get(self, name: str) -> Any:
        """Look up a class.

        Args:
            name: its name. An unknown one raises ``KeyError``, which lists the nearest matches.

        Returns:
            The class.
        """
        if name not in self:
            raise ConfigError(f"there is no {self._kind} named {name!r}. {choices(name, self._classes)}")
        return self._classes[name]

    def __contains__(self, name: object) -> bool:
        return isinstance(name, str) and name in self._classes

    def __iter__(self) -> Iterator[tuple[str, Any]]:
        return iter(self._classes.items())

    def _add_missing(self, *classes: type) -> None:
        for cls in classes:
            self._classes.setdefault(cls.__name__, cls)


OPTIMIZER_REGISTRY = Registry("optimizer")
"""The optimizers that `build_optimizer` knows: `.get(name)` looks one up, and `.register()` adds one."""
LR_SCHEDULER_REGISTRY = Registry("scheduler")
"""The schedulers that `build_lr_scheduler` knows: `.get(name)` looks one up, and `.register()` adds one."""


def _subclasses(module: ModuleType, base: type) -> list[type]:
    found = (value for name, value in vars(module).items() if not name.startswith("_"))
    return [cls for cls in found if inspect.isclass(cls) and issubclass(cls, base) and cls is not base]


def register_torch_optimizers() -> None:
    """Register torch's optimizers, with fastcore's in place of those it has. Importing has already done this."""
    OPTIMIZER_REGISTRY._add_missing(Adam, AdamW, SGD, *_subclasses(torch.optim, torch.optim.Optimizer))


def register_torch_lr_scheduler() -> None:
    """Register torch's schedulers, with fastcore's in place of those it has. Importing has already done this."""
    base = LRScheduler
    LR_SCHEDULER_REGISTRY._add_missing(
        *_subclasses(lr_scheduler, base), *_subclasses(torch.optim.lr_scheduler, base), SWALR
    )


def register_cosine_lr_scheduler() -> None:
    """Register ``CosineLR``. Importing has already done this."""
    LR_SCHEDULER_REGISTRY._add_missing(lr_scheduler.CosineLR)


register_torch_optimizers()
register_torch_lr_scheduler()


def build_optimizer(cfg: Any, params: Any = None) -> Any:
    """Build the optimizer that a configuration describes.

    Args:
        cfg: nested mappings, namespaces or dataclasses. ``solver.optimizer.name`` is a name in ``OPTIMIZER_REGISTRY``.
            The class's arguments are that section's ``args``, or its other keys. ``"1e-3"`` is read as a number.
        params: the parameters or parameter groups to optimize.

    Returns:
        The optimizer, or its class if ``params`` is not given.

    Example:
        >>> import torch
        >>> from fastcore.optim import build_optimizer
        >>> cfg = {"solver": {"optimizer": {"name": "SGD", "lr": "1e-2"}}}
        >>> build_optimizer(cfg, torch.nn.Linear(8, 1).parameters()).defaults["lr"]
        0.01
    """
    return _build(OPTIMIZER_REGISTRY, cfg, "solver.optimizer", params)


def build_lr_scheduler(cfg: Any, optimizer: torch.optim.Optimizer | None = None) -> Any:
    """Build the scheduler that a configuration describes.

    Args:
        cfg: as for :func:`build_optimizer`. ``solver.lr_scheduler.name`` is a name in ``LR_SCHEDULER_REGISTRY``.
        optimizer: the optimizer to schedule.

    Returns:
        The scheduler, or its class if ``optimizer`` is not given.
    """
    return _build(LR_SCHEDULER_REGISTRY, cfg, "solver.lr_scheduler", optimizer)


def _build(registry: Registry, cfg: Any, path: str, first_argument: Any) -> Any:
    name = lookup(cfg, f"{path}.name")
    try:
        cls = registry.get(name)
    except ConfigError as error:
        raise ConfigError(f"cfg.{path}.name: {error}") from None
    if first_argument is None:
        return cls
    arguments = _arguments(cls, lookup(cfg, path), f"cfg.{path}")
    try:
        return cls(first_argument, **arguments)
    except (TypeError, ValueError) as error:
        raise ConfigError(f"cfg.{path}: {name} could not be built with {arguments}: {error}") from error


def _arguments(cls: Callable[..., Any], section: Any, path: str) -> dict[str, Any]:
    parameters = list(inspect.signature(cls).parameters.values())[1:]
    known = {p.name: p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)}
    given = {key: value for key, value in entries(section, path).items() if key != "name"}
    if (args := given.pop("args", None)) is not None:
        # If there is `args`, other keys that the class does not take are ignored: they are for the user's script.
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
    return {
        key: _parse_strings(value, str(known[key].annotation) if key in known else "") for key, value in given.items()
    }


def _parse_strings(value: Any, annotation: str) -> Any:
    """Convert strings to the numbers or bools that `annotation` asks for, since YAML reads 1e-3 as a string."""
    if isinstance(value, str):
        wanted = set(re.findall(r"\w+", annotation))
        if "bool" in wanted and value.lower() in ("true", "false"):
            return value.lower() == "true"
        if "str" in wanted or not _NUMBER_PATTERN.fullmatch(value.strip()):
            return value
        number = float(value)
        return int(number) if number.is_integer() and "int" in wanted and "float" not in wanted else number
    if isinstance(value, Sequence) and not isinstance(value, (bytes, Mapping)):
        items = [_parse_strings(item, annotation) for item in value]
        return tuple(items) if isinstance(value, tuple) or "tuple" in annotation else items
    return value
