"""Changes how one module is called, and leaves its class, its `forward` and its pickle as they are.

torch calls a module's `_compiled_call_impl`, if it has one, in place of its hooks and `forward`. That is how
`Module.compile` works, and torch.compile and torch.export ignore the attribute.
"""

from __future__ import annotations

import copy
import weakref
from collections.abc import Callable
from types import FunctionType, MethodType
from typing import Any

import torch
from torch import nn
from torch._C._dynamo import eval_frame
from torch.nn.modules.module import _has_any_global_hook
from torch.utils._device import DeviceContext

from fastcore._compat.tracing import is_recording, is_transforming

_CALL = "_compiled_call_impl"
# Python and torch look each of these up on the instance.
_COPIERS = {"__getstate__": "get_state", "__deepcopy__": "deep_copy", "_replicate_for_data_parallel": "replicate"}


def _caller(reference: Any, function: Callable[..., Any]) -> Callable[..., Any]:
    """A plain function, since TorchScript passes over one that it cannot compile, and rejects any other callable."""

    def call(*args: Any, **kwargs: Any) -> Any:
        module = reference()
        if torch.compiler.is_compiling() or eval_frame.get_eval_frame_callback():
            return module._call_impl(*args, **kwargs)
        if kwargs or is_customized(module) or _is_watched():
            return module._call_impl(*args, **kwargs)
        return function(module, *args)

    return call


_CALL_CODE = _caller(None, print).__code__

# Where torch.compile runs a module's call eagerly, it would compile this frame, once for each module, up to its limit.
eval_frame.set_code_exec_strategy(
    _CALL_CODE, eval_frame._FrameExecStrategy(eval_frame._FrameAction.SKIP, eval_frame._FrameAction.DEFAULT)
)


class _Copier:
    """Keeps the override out of a module's pickle, and gives each copy an override of its own."""

    def __init__(self, reference: Any, function: Callable[..., Any]) -> None:
        self.reference, self.function = reference, function

    def get_state(self) -> Any:
        module = self.reference()
        state = module.__class__.__getstate__(module)
        return {k: v for k, v in state.items() if not _is_ours(v)} if isinstance(state, dict) else state

    def deep_copy(self, memo: dict[int, Any]) -> nn.Module:
        module = self.reference()
        if own := getattr(type(module), "__deepcopy__", None):
            return override_call(own(module, memo), self.function)
        twin = copy._reconstruct(module, memo, *module.__reduce_ex__(4))  # type: ignore[attr-defined]
        return override_call(twin, self.function)

    def replicate(self) -> nn.Module:
        module = self.reference()
        return override_call(module.__class__._replicate_for_data_parallel(module), self.function)


def _is_watched() -> bool:
    """Whether anything, in the whole program, expects to see torch's own modules and functions run."""
    modes = torch._C._len_torch_function_stack()
    return bool(
        _has_any_global_hook()
        or nn.Module.__call__ is not nn.Module._wrapped_call_impl  # torch.fx replaces it while it traces
        or is_recording()
        or is_transforming()
        # A DeviceContext only sets the default device.
        or (modes and not all(isinstance(torch._C._get_function_stack_at(i), DeviceContext) for i in range(modes)))
    )


def override_call(module: nn.Module, function: Callable[..., Any]) -> nn.Module:
    """Make `module(*args)` call `function(module, *args)`, whenever nothing could tell the difference.

    Deep copies and DataParallel's replicas keep the override. Pickles and shallow copies lose it.
    """
    if not is_compiled(module):
        reference = weakref.ref(module)  # without a cycle, `del model` frees its memory at once
        copier = _Copier(reference, function)
        vars(module).update({attribute: getattr(copier, method) for attribute, method in _COPIERS.items()})
        vars(module)[_CALL] = _caller(reference, function)
    return module


def remove_override(module: nn.Module) -> None:
    for attribute in (_CALL, *_COPIERS):
        if _is_ours(vars(module).get(attribute)):
            del vars(module)[attribute]


def _is_ours(value: object) -> bool:
    if type(value) is FunctionType:
        return value.__code__ is _CALL_CODE
    return type(value) is MethodType and type(value.__self__) is _Copier


def is_overridden(module: nn.Module) -> bool:
    return getattr(module._compiled_call_impl, "__code__", None) is _CALL_CODE


def is_compiled(module: nn.Module) -> bool:
    """Whether its `compile` method has been called."""
    return module._compiled_call_impl is not None and not is_overridden(module)


def has_hooks(module: nn.Module) -> bool:
    return bool(
        module._forward_hooks or module._forward_pre_hooks or module._backward_hooks or module._backward_pre_hooks
    )


def is_customized(module: nn.Module) -> bool:
    """Whether it has hooks, is compiled or has a `forward` of its own. It runs for each layer, so it calls nothing."""
    state = module.__dict__
    return bool(
        state["_forward_hooks"]
        or state["_forward_pre_hooks"]
        or state["_backward_hooks"]
        or state["_backward_pre_hooks"]
        or "forward" in state
        or (_CALL in state and getattr(state[_CALL], "__code__", None) is not _CALL_CODE)
    )


def classes_if_uncustomized(module: nn.Module) -> set[type] | None:
    """The classes of the module and of all modules inside it, or None if one of them `is_customized`."""
    modules: list[Any] = [module]
    for each in modules:
        if each is not None:  # a child that was removed
            if is_customized(each):
                return None
            modules += each._modules.values()
    return set(map(type, modules)) - {type(None)}
