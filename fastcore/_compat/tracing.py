"""Whether torch is recording or transforming the calls that are made now.

A compiled kernel reads and writes raw memory, which no tracer or transform can follow. Ops ask here before they run
one. torch has no public test for most of these states.
"""

import operator
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch


def _private(path: str, default: Any) -> Any:
    """A name under `torch._C`. If a release drops it, only what it tells is lost."""
    try:
        return operator.attrgetter(path)(torch._C)
    except AttributeError:
        return default


in_func_transform = torch._C._are_functorch_transforms_active  # inside torch.func.vmap, grad, jvp and the like
# From torch.autograd.grad(is_grads_batched=True).
is_batched_gradient = _private("_functorch.is_legacy_batchedtensor", lambda tensor: False)
# In a backward pass with retain_graph=True.
is_keeping_graph = _private("_autograd._get_current_graph_task_keep_graph", lambda: True)
_frame_callback = _private("_dynamo.eval_frame.get_eval_frame_callback", lambda: None)


def never_compile(function: Callable[..., Any]) -> None:
    """Keep torch.compile from starting a graph at this function. It still compiles those that the function calls."""
    with suppress(AttributeError, TypeError):  # the compiler then traces through the function, to the stock code
        frames: Any = _private("_dynamo.eval_frame", None)
        strategy = frames._FrameExecStrategy(frames._FrameAction.SKIP, frames._FrameAction.DEFAULT)
        frames.set_code_exec_strategy(function.__code__, strategy)


def is_compiler_active() -> bool:
    """Whether torch.compile is tracing this call, or would compile a function that is called now."""
    return torch.compiler.is_compiling() or bool(_frame_callback())


never_compile(is_compiler_active)


def is_recording() -> bool:
    """Whether torch.compile, torch.jit.trace or a dispatch mode, such as make_fx's, must see each op."""
    return torch.compiler.is_compiling() or torch._C._len_torch_dispatch_stack() > 0 or torch._C._is_tracing()


def is_transforming() -> bool:
    """Whether a torch.func transform or forward-mode autograd is active."""
    return in_func_transform() or torch.autograd.forward_ad._current_level >= 0


def is_followed() -> bool:
    """`is_recording() or is_transforming()` in one call, for a caller that has ruled out torch.compile."""
    is_recorded = torch._C._len_torch_dispatch_stack() > 0 or torch._C._is_tracing()
    return is_recorded or in_func_transform() or torch.autograd.forward_ad._current_level >= 0


def is_plain_eager(tensor: torch.Tensor) -> bool:
    """Whether a kernel may read the tensor's memory: it is no subclass, and nothing records or transforms its ops."""
    return not (
        is_recording()
        or type(tensor) not in (torch.Tensor, torch.nn.Parameter)
        or is_transforming()
        or is_batched_gradient(tensor)
    )


def missing(owner: object, names: str) -> str | None:
    """If this torch lacks one of these private names, the reason to do without what needs them."""
    return next((f"this torch has no {name}" for name in names.split() if not hasattr(owner, name)), None)
