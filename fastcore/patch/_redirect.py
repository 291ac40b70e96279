"""Changes what a Python function does, and keeps the function object.

Rebinding a name would miss the imports, default arguments, subclasses and decorators that already hold the function,
and would break its pickling. So the function's code is swapped for a trampoline.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FunctionType
from typing import Any


def _trampoline(*args: Any, _fastcore_hook: Any, **kwargs: Any) -> Any:
    return _fastcore_hook.call(*args, **kwargs)


def _with_cell(cell: Any) -> Callable[..., Any]:
    """A trampoline for a method that uses `super()`. New code must have as many closure cells as the old."""

    def trampoline(*args: Any, _fastcore_hook: Any, **kwargs: Any) -> Any:
        nonlocal cell
        return _fastcore_hook.call(*args, **kwargs)

    return trampoline


@contextmanager
def redirect(function: FunctionType, original: Callable[..., Any], hook: Any) -> Iterator[None]:
    """Within the block, `function` passes its calls to `hook.call`. `original` is a copy that runs its code."""
    code, defaults = function.__code__, function.__kwdefaults__
    template = _with_cell(None) if function.__closure__ else _trampoline
    function.__code__ = template.__code__.replace(co_name=function.__name__)
    function.__kwdefaults__ = {**(defaults or {}), "_fastcore_hook": hook}
    # `inspect` and TorchScript find the source and the signature by the first two.
    marks = {"__wrapped__": original, "__signature__": inspect.signature(original), "original": original}
    vars(function).update(marks)
    try:
        yield
    finally:
        function.__code__, function.__kwdefaults__ = code, defaults
        for name in marks:
            delattr(function, name)
