"""Takes the calls of a few of torch's ops in its dispatcher, on one thread and for as long as is wanted.

A kernel on the CPU key would cost every convolution in the process a round trip through Python. These sit on a key that
torch keeps for modes and never turns on. It lies above autograd, and TorchScript's calls pass through it too.
"""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable
from typing import Any

import torch

from fastcore._compat.tracing import is_compiler_active, missing, never_compile

_KEY = "TESTING_ONLY_GenericMode"
_key: Any = None
_kernels: dict[str, Callable[..., Any]] = {}  # by aten op
_libraries: list[torch.library.Library] = []  # a registration lasts as long as its library
_registering = threading.Lock()


def take(name: str, kernel: Callable[..., Any]) -> None:
    """Give an aten op a kernel, unless it has one. That gets its arguments, and returns None to leave it to torch."""
    with _registering:
        if _kernels.setdefault(name, kernel) is kernel and _libraries:
            _register(_libraries[-1], name)


def _register(aten: torch.library.Library, name: str) -> None:
    op, _, overload = name.partition(".")
    stock = getattr(torch, name, None) or getattr(getattr(torch.ops.aten, op), overload or "default")
    aten.impl(name, _or_torch(_kernels[name], stock), _KEY)


@functools.cache
def why_ops_are_not_taken() -> str | None:
    """The first call registers the kernels."""
    global _key
    names = "_dispatch_tls_set_dispatch_key_included _dispatch_tls_is_dispatch_key_included DisableTorchFunction"
    if reason := missing(torch._C, names):
        return reason
    try:
        with _registering:
            if not _libraries:  # or another thread was first
                _key = torch._C._parse_dispatch_key(_KEY)
                others, aten = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")
                others.fallback(torch.library.fallthrough_kernel, _KEY)
                for name in _kernels:
                    _register(aten, name)
                _libraries.extend([others, aten])
    except (AttributeError, RuntimeError, TypeError) as error:
        return f"torch's dispatcher has changed: {error}"
    return None


def call_taking_ops(is_on: bool, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call the function with the kernels on or off."""
    if why_ops_are_not_taken() or torch._C._dispatch_tls_is_dispatch_key_included(_key) == is_on:
        return function(*args, **kwargs)
    torch._C._dispatch_tls_set_dispatch_key_included(_key, is_on)
    try:
        return function(*args, **kwargs)
    finally:
        torch._C._dispatch_tls_set_dispatch_key_included(_key, not is_on)


def _or_torch(kernel: Callable[..., Any], stock: Callable[..., Any]) -> Callable[..., Any]:
    def run(*args: Any, **kwargs: Any) -> Any:  # only options that are not at their defaults come as keywords
        torch._C._dispatch_tls_set_dispatch_key_included(_key, False)
        try:
            with torch._C.DisableTorchFunction():  # a subclass or a mode has had its turn, above the dispatcher
                result = None if kwargs or is_compiler_active() else kernel(*args)
                return stock(*args, **kwargs) if result is None else result
        finally:
            torch._C._dispatch_tls_set_dispatch_key_included(_key, True)

    never_compile(run)
    return run
