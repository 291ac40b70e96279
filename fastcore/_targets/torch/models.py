"""Takes each call of a network, so that hand-written, loaded, scripted and copied ones are found too."""

from __future__ import annotations

import functools
import threading
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.compiler import is_dynamo_compiling

from fastcore._compat.module_calls import calls_of, is_compiled, is_replica
from fastcore._compat.torch_patch_points import is_in_backward
from fastcore._compat.tracing import is_compiler_active, never_compile
from fastcore._ops.convolution.table import SMALL
from fastcore._targets.target import Observer, Reporter
from fastcore._targets.torch.networks.calls import Network, run_module, run_network
from fastcore._targets.torch.networks.state import Call, current

_WRAPPERS = (nn.DataParallel, nn.parallel.DistributedDataParallel, nn.Sequential)
_COMPILED = Call.idle("it is compiled")


class _Hook(threading.local):
    """Inside a network `call` is `_Models.call_inner`, or torch's own function if there is nothing to replace."""

    def __init__(self, call: Callable[..., Any]) -> None:
        self.call = call


class _Models(Observer):
    part = "models"

    def hook(self, call: Callable[..., Any]) -> Any:
        reported = set[type]()

        def sieve(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            """A classifier's loss takes only microseconds."""
            if is_dynamo_compiling() or type(module) not in reported:
                return call(module, *args, **kwargs)
            compiled, plain = calls_of(module)
            return plain(*args, **kwargs) if compiled is None else self.original(module, *args, **kwargs)

        never_compile(sieve)
        self._hook, self._reported_losses, self._seen = _Hook(sieve), reported, set[type]()
        return self._hook

    def intercept(self, reporter: Reporter, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if current.call or not reporter.is_enabled("models"):
            return self.original(module, *args, **kwargs)
        network = Network.of(module)
        if not network.name and not network.calls & (network.calls - 1):  # ever more rarely, as for a loss
            network.name = _name(module)
        if not network.name:
            network.calls += 1
            is_new, kind = type(module) not in self._seen, type(module)
            self._seen.add(kind)
            if not is_new or "loss" not in f"{kind.__module__} {kind.__name__}".lower():
                return self.original(module, *args, **kwargs)
            counted, result = reporter.count_of("losses"), self.original(module, *args, **kwargs)
            if reporter.count_of("losses") == counted:
                reporter.leave_alone("losses", kind)
            if kind.__module__ == nn.modules.loss.__name__:  # which call no network
                self._reported_losses.add(kind)
            return result
        # A checkpoint calls parts of a network again in the backward pass.
        reporter = Reporter() if is_in_backward() else reporter.named(network.name)
        is_left_compiled = is_compiled(module) or _is_compiled_wrapper(module)
        call = _COMPILED if is_left_compiled else network.choose_call(module, args, kwargs)
        # Training and inference run different code, so each has its own first calls.
        if not call.is_idle and reporter.named(f"{network.name} {torch.is_grad_enabled()}").takes_check():
            call.checker = reporter
        # An idle network's layers may be tiny, so they go straight to torch.
        outermost, self._hook.call = self._hook.call, self.original if call.is_idle else self.call_inner
        before = reporter.switch_to("models")
        try:
            return run_network(call, functools.partial(self.original, module), module, args, kwargs)
        finally:
            self._hook.call, call.checker = outermost, None
            _report(reporter, call)
            reporter.switch_to(before)

    def call_inner(self, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if is_compiler_active():
            return self.original(module, *args, **kwargs)
        return run_module(functools.partial(self.original, module), module, args, kwargs)


def _is_compiled_wrapper(module: nn.Module) -> bool:
    return type(module).__name__ == "OptimizedModule"  # importing the class takes a second


def _name(module: nn.Module) -> str | None:
    """None for a module that is no network, such as a loss or a filter. A wrapper has the name of what it wraps."""
    while (isinstance(module, _WRAPPERS) or _is_compiled_wrapper(module)) and len([*module.children()]) == 1:
        module = next(module.children())
    if isinstance(module, torch.jit.ScriptModule):
        return f"{module.original_name} (TorchScript)"
    weights = (weight for _, weight in nn.Module.named_parameters(module))
    is_network = is_replica(module) or any(type(weight) is not nn.Parameter or weight.dim() for weight in weights)
    return type(module).__name__ if is_network else None


@functools.lru_cache(64)  # an idle call is used again and again
def _outcome(call: Call) -> tuple[str | None, list[str]]:
    """Why nothing was replaced, if that is so, and any other notes."""
    counts = Counter(call.left)
    left = [f"{count} {kind}{'s' * (count > 1)} left to torch: {why}" for (kind, why), count in counts.items()]
    notes = [*sorted(call.notes), *(text for text in left if not text.endswith(SMALL))]
    if call.replaced:
        return None, notes
    plain = "its layers are small, so torch's are faster" if call.left else "fastcore replaces none of its layers"
    return next(iter(notes), plain), notes[1:]


def _report(reporter: Reporter, call: Call) -> None:
    """A call counts as replaced only if a kernel of ours ran."""
    reason, notes = _outcome(call) if call.is_idle else _outcome.__wrapped__(call)
    reporter.count(reason)
    for text in notes:
        reporter.note(text)
    if call.difference:
        with reporter.checking() as record:
            record(call.difference)


never_compile(_Hook.__init__)
never_compile(_Models.call_inner)
_Models("torch.nn.modules.module:Module._wrapped_call_impl")
