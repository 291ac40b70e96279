"""Changes what a Python function does, and keeps the function object.

Rebinding a name would miss the imports, default arguments, subclasses and decorators that already hold the function,
and would break its pickling. So the function's code is swapped for a trampoline.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable
from types import FunctionType
from typing import Any

_HOOK = "_fastcore_hook"


def _trampoline(*args: Any, _fastcore_hook: Any, **kwargs: Any) -> Any:
    return _fastcore_hook.call(*args, **kwargs)


def _with_cell(cell: Any) -> Callable[..., Any]:
    """A trampoline for a method that uses `super()`. New code must have as many closure cells as the old."""

    def trampoline(*args: Any, _fastcore_hook: Any, **kwargs: Any) -> Any:
        nonlocal cell
        return _fastcore_hook.call(*args, **kwargs)

    return trampoline


class Redirect:
    """Sends the calls of a function, from under any decorators, to `hook.call`. `original` still runs its old code."""

    def __init__(self, decorated: Callable[..., Any]) -> None:
        self.function = function = inspect.unwrap(decorated)
        if not isinstance(function, FunctionType) or len(function.__closure__ or ()) > 1:
            raise TypeError(f"{decorated!r} is not a plain Python function")
        original = FunctionType(
            function.__code__, function.__globals__, None, function.__defaults__, function.__closure__
        )
        original.__kwdefaults__ = function.__kwdefaults__
        for name in ("__module__", "__name__", "__qualname__", "__doc__", "__annotations__"):
            setattr(original, name, getattr(function, name))
        self.original: Callable[..., Any] = original

    def start(self, hook: Any) -> None:
        function, template = self.function, _with_cell(None) if self.function.__closure__ else _trampoline
        # Where `inspect` and TorchScript find the source and the signature.
        vars(function).update(__wrapped__=self.original, __signature__=inspect.signature(self.original))
        function.__kwdefaults__ = {**(function.__kwdefaults__ or {}), _HOOK: hook}
        function.__code__ = template.__code__.replace(co_name=function.__name__)

    def stop(self) -> None:
        self.function.__code__ = self.original.__code__
        self.function.__kwdefaults__ = self.original.__kwdefaults__
        del self.function.__wrapped__, self.function.__signature__
