"""Changes how one module is called, and leaves its class, its `forward` and its pickle as they are.

torch calls a module's `_compiled_call_impl`, if it has one, in place of its hooks and `forward`. That is how
`Module.compile` works, and torch.compile and torch.export ignore the attribute.
"""

from __future__ import annotations

import contextlib
import functools
import operator
import sys
import weakref
from collections.abc import Callable, Iterable, Iterator
from types import FunctionType
from typing import Any

import torch
from torch import nn

from fastcore._compat.tracing import is_compiler_active, missing, never_compile

_CALL, _BUFFER_NAMES = "_compiled_call_impl", "_non_persistent_buffers_set"

# Gives what a module's call runs: the first of the two, unless that is None.
calls_of = operator.attrgetter(_CALL, "_call_impl")

# All that a call of a known module runs.
METHODS = ["__call__", "_call_impl", "forward", "__iter__", "encode", "decode", "_conv_forward", "_output_padding"]
METHODS += ["_apply_instance_norm", "_check_input_dim", "_get_no_batch_dim", "_handle_no_batch_input", "bn_function"]
METHODS += ["_forward_impl"]

WHY_HOOKS_ARE_HIDDEN = (
    missing(nn.Module(), "_forward_hooks _forward_pre_hooks _backward_hooks _backward_pre_hooks _modules")
    or missing(nn.modules.module, "_has_any_global_hook")
    or missing(torch._C, "_len_torch_function_stack _get_function_stack_at")
)


class Override:
    """Takes a module's calls. It names no module, since other objects are often built from a module's `__dict__`."""

    # TorchScript passes over a function that it cannot compile, and rejects any other callable.
    __class__ = FunctionType  # type: ignore[assignment]

    def __init__(self, function: Callable[..., Any], may_be_skipped: bool = True) -> None:
        self.function, self.may_be_skipped = function, may_be_skipped

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        module = sys._getframe(1).f_locals["self"]  # of `Module.__call__`, which does not pass it on
        if is_compiler_active():
            return module._call_impl(*args, **kwargs)
        return self.function(module._call_impl, module, args, kwargs)

    def __reduce__(self) -> Any:
        return type(None), ()  # for a class whose own `__getstate__` does not drop the attribute

    def __deepcopy__(self, memo: dict[int, Any]) -> Override:
        return self


never_compile(Override.__call__)


class _BufferNames(set[str]):
    """A set that each module has. It pickles as a plain one, and hands the override on to the module's deep copy."""

    def __init__(self, names: set[str], owner: nn.Module) -> None:
        super().__init__(names)
        self.owner = weakref.ref(owner)

    def __reduce__(self) -> Any:
        return set, (list(self),)

    def __deepcopy__(self, memo: dict[int, Any]) -> set[str]:
        owner = self.owner()
        if owner is None or id(owner) not in memo or not override_of(owner):
            return set(self)
        vars(memo[id(owner)])[_CALL] = override_of(owner)
        return _BufferNames(self, memo[id(owner)])


def set_override(module: nn.Module, override: Override | None) -> None:
    """Make `module(...)` call `override.function(stock, module, args, kwargs)`, where `stock(...)` is torch's."""
    # torch.compile would trace through a class's own `__call__` into the override.
    if is_compiled(module) or type(module).__call__ is not nn.Module.__call__:
        return
    state = vars(module)
    state.pop(_CALL, None)
    if override:
        state[_CALL] = override
    if (names := state.get(_BUFFER_NAMES)) is not None:
        state[_BUFFER_NAMES] = _BufferNames(names, module) if override else set(names)


@contextlib.contextmanager
def overriding(modules: Iterable[nn.Module], function: Callable[..., Any]) -> Iterator[None]:
    """An override for a while, ahead of any other. Its `stock` is what the module's call would have run."""

    def run(earlier: Any, stock: Callable[..., Any], module: nn.Module, args: Any, kwargs: Any) -> Any:
        if isinstance(earlier, Override):
            return function(lambda *a, **k: earlier.function(stock, module, a, k), module, args, kwargs)
        return function(earlier or stock, module, args, kwargs)

    states = [(vars(module), vars(module).get(_CALL)) for module in modules]
    for state, earlier in states:
        state[_CALL] = Override(functools.partial(run, earlier), getattr(earlier, "may_be_skipped", earlier is None))
    try:
        yield
    finally:
        for state, earlier in states:
            state.pop(_CALL, None)
            if earlier:
                state[_CALL] = earlier


def override_of(module: nn.Module) -> Override | None:
    call = vars(module).get(_CALL)
    return call if isinstance(call, Override) else None


def is_compiled(module: nn.Module) -> bool:
    """Whether its `compile` method has been called."""
    return vars(module).get(_CALL) is not None and not override_of(module)


def is_replica(module: nn.Module) -> bool:
    """Whether `DataParallel` has made it, for one call."""
    return "_is_replica" in vars(module)


def children_unless_customized(module: nn.Module) -> dict[str, Any] | None:
    """None if it has hooks, is compiled or has a method of its own. It runs for each layer, so it calls little."""
    state = module.__dict__
    call = state.get(_CALL)
    is_customized = (
        state["_forward_hooks"]
        or state["_forward_pre_hooks"]
        or state["_backward_hooks"]
        or state["_backward_pre_hooks"]
        or not state.keys().isdisjoint(METHODS)
        or (call is not None and not (type(call) is Override and call.may_be_skipped))
    )
    return None if is_customized else state["_modules"]


def are_modules_watched() -> bool:
    """Whether a global hook or a function mode expects to see each module or function run."""
    modes = torch._C._len_torch_function_stack()
    return nn.modules.module._has_any_global_hook() or (
        # A DeviceContext only sets the default device.
        modes > 0 and any(type(torch._C._get_function_stack_at(i)).__name__ != "DeviceContext" for i in range(modes))
    )
