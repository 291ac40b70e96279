"""Subclasses of stock classes: fastcore's drop-ins, and the program's own, which may change what a method does."""

from __future__ import annotations

import functools
import inspect
from typing import Any, TypeVar

from fastcore._targets.target import Unsupported

_Class = TypeVar("_Class", bound=type)


def with_stock_signature(drop_in: _Class) -> _Class:
    """For a drop-in that inherits `__init__(self, *args, <its own keywords>, **kwargs)`: show the stock arguments too.

    The stock class is its last base. Editors, and code that inspects signatures, read this one.
    """
    ours, stock = (inspect.getattr_static(kind, "__init__") for kind in (drop_in, drop_in.__bases__[-1]))

    def init(self: Any, *args: Any, **kwargs: Any) -> None:
        ours(self, *args, **kwargs)

    given = inspect.signature(stock)
    added = [each for each in inspect.signature(ours).parameters.values() if each.kind is each.KEYWORD_ONLY]
    vars(init)["__signature__"] = given.replace(parameters=[*given.parameters.values(), *added])
    init.__doc__ = stock.__doc__
    type.__setattr__(drop_in, "__init__", init)
    return drop_in


def is_drop_in(owner: Any) -> bool:
    """Whether the program has itself chosen a class of fastcore's."""
    return any(base.__module__.startswith("fastcore.") for base in type(owner).__mro__)


def check_unchanged(owner: Any, stock: type, method: str) -> None:
    """Raise Unsupported if the object's class may change what the stock `method` does.

    It may override the constructor and add methods. It may also override `method`, and has then called the stock one.
    """
    kind: Any = type(owner)
    if kind is not stock and (overridden := _overridden(kind, stock, method)):
        raise Unsupported(f"the subclass overrides {overridden}")


# No replaced method calls these.
_HARMLESS = {"aggregate", "reset", "state_dict", "load_state_dict", "zero_grad", "extra_repr", "backend", "_abc_impl"}


@functools.lru_cache(maxsize=1024)
def _overridden(kind: type, stock: type, method: str) -> str | None:
    for base in kind.__mro__:
        for name, value in () if base in stock.__mro__ else vars(base).items():
            if name in ("__getattr__", "__getattribute__"):
                return name
            is_harmless = name == method or name in _HARMLESS or name.startswith("__")
            if not is_harmless and (hasattr(stock, name) or isinstance(value, property)):
                return name
    return None
