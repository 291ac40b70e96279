"""Runs the method of one of fastcore's drop-in classes on an object of the stock class."""

from __future__ import annotations

import functools
import inspect
from typing import Any, TypeVar

from fastcore._targets.target import Reporter, Target, Unsupported

_Class = TypeVar("_Class", bound=type)


class StandIn:
    """Marks an object of a drop-in class that shares the attributes of a stock object, for one call."""


class DropInMethod(Target):
    """Replaces a stock class's method with that of its drop-in subclass."""

    def __init__(self, stock: type, drop_in: type, method: str, **overrides: Any) -> None:
        super().__init__(f"{stock.__module__}:{stock.__name__}.{method}")
        self.kind, self.method = stock, method
        self._stand_in_class = type(drop_in.__name__, (drop_in, StandIn), overrides)

    def intercept(self, reporter: Reporter, owner: Any, /, *args: Any, **kwargs: Any) -> Any:
        if isinstance(owner, StandIn):  # the drop-in has turned to the stock method
            raise Unsupported(self.fallback_reason(owner))
        return reporter.replace(owner, *args, **kwargs)

    def name(self, owner: Any, /, *args: Any, **kwargs: Any) -> str | None:
        return None if is_drop_in(owner) else type(owner).__name__

    def fallback_reason(self, stand_in: Any) -> str:
        return "an option or an input that only MONAI's code handles"

    def run(self, reporter: Reporter, owner: Any, /, *args: Any, **kwargs: Any) -> Any:
        check_unchanged(owner, self.kind, self.method)
        stand_in: Any = object.__new__(self._stand_in_class)
        object.__setattr__(stand_in, "__dict__", vars(owner))
        # Through the class, since the object's own attribute may be a wrapper that has led here.
        return getattr(self._stand_in_class, self.method)(stand_in, *args, **kwargs)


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
