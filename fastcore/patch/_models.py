"""Accelerates each network when it is first called, so that hand-written, loaded and copied ones are found too."""

from __future__ import annotations

import copy
import threading
import weakref
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from fastcore._compat.module_calls import is_overridden, remove_override
from fastcore._compat.torch_patch_points import (
    call_module,
    is_compiler_active,
    is_in_backward,
    is_replica,
    never_compile,
)
from fastcore._compat.tracing import is_recording, is_transforming
from fastcore._tree import as_plain_tensor, leaves
from fastcore.nn import accelerate, explain, restore
from fastcore.nn._accelerate import is_replaceable
from fastcore.nn._known import may_start_region
from fastcore.patch._compare import compare, copies, isolated
from fastcore.patch._log import Entry
from fastcore.patch._redirect import Redirect
from fastcore.patch._replacement import checking, summary
from fastcore.patch._session import Session

_WRAPPERS = (nn.DataParallel, nn.parallel.DistributedDataParallel)
_GRADIENT_ROUNDING = 2e-2  # rounding moves a few values across an activation's kink, and each changes the gradient


def apply(session: Session) -> None:
    if session.is_enabled("models"):
        _Models(session).start()


class _Hook(threading.local):
    """Inside a network, `call` is torch's own function, so that its layers pay next to nothing for the patch."""

    def __init__(self, call: Callable[..., Any]) -> None:
        self.call = call


@dataclass
class _Seen:
    """A module that has been called from outside any other."""

    reference: Any
    calls: int = 0
    has_parameters: bool = False
    layers: int = 0  # a hash of its replaceable layers when it was last accelerated, or 0 without any
    name: str | None = None  # in the report, if it is accelerated


class _Models:
    def __init__(self, session: Session) -> None:
        self.session, self.redirect, self.hook = session, Redirect(call_module), _Hook(self.call_outermost)
        self.original = self.redirect.original
        self.seen: dict[int, _Seen] = {}  # by id, since a module's class may define equality
        self.checked_calls: Counter[tuple[str, bool]] = Counter()
        self.changed: weakref.WeakValueDictionary[int, nn.Module] = weakref.WeakValueDictionary()

    def start(self) -> None:
        self.redirect.start(self.hook)
        self.session.undo.callback(self.stop)
        for function in (call_module, _Models.call_outermost, _Hook.__init__):
            never_compile(function)

    def stop(self) -> None:
        self.redirect.stop()
        for module in list(self.changed.values()):
            remove_override(module)

    def call_outermost(self, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        session = self.session
        if is_compiler_active() or session.thread.runs_stock:
            return self.original(module, *args, **kwargs)
        # What a checkpoint recomputes in the backward pass must run as it did the first time.
        if is_in_backward() or is_replica(module):
            return self.original(module, *args, **kwargs)
        seen = self._accelerate(module)
        if seen.name is None:
            return self._call_unchanged(seen, module, args, kwargs)
        entry = session.log.entry("models", seen.name)
        before = session.log.switch_to("models")
        self.hook.call = self._checking_call(entry) if self._takes_check(seen.name) else self.original
        try:
            return self.hook.call(module, *args, **kwargs)
        finally:
            self.hook.call = self.call_outermost
            entry.calls += 1
            session.log.switch_to(before)
            if session.is_child:
                session.save_for_parent()

    def _takes_check(self, name: str) -> bool:
        """Training and inference run different code, so each has its own first calls."""
        key = name, torch.is_grad_enabled()
        is_due = self.checked_calls[key] < self.session.options.checked_calls and _can_check()
        self.checked_calls[key] += is_due
        return is_due

    def _call_unchanged(self, seen: _Seen, module: nn.Module, args: Any, kwargs: Any) -> Any:
        """For a module with no layer to replace. One without parameters, such as a loss, is not timed as a model."""
        log = self.session.log
        before = log.switch_to("models") if seen.has_parameters else None
        self.hook.call = self.original
        try:
            return self.original(module, *args, **kwargs)
        finally:
            self.hook.call = self.call_outermost
            if seen.has_parameters:
                log.switch_to(before)

    def _accelerate(self, module: nn.Module) -> _Seen:
        if (seen := self.seen.get(key := id(module))) is None:
            seen = self.seen[key] = _Seen(weakref.ref(module, lambda _: self.seen.pop(key, None)))
        seen.calls += 1
        if not seen.calls & (seen.calls - 1):  # at calls 1, 2, 4, 8 and so on, for lazy layers and for added ones
            seen.has_parameters = next(nn.Module.named_parameters(module), None) is not None
            layers = tuple(id(layer) for _, layer in module.named_modules() if is_replaceable(layer))
            if layers and hash(layers) != seen.layers:
                # A network may be called both by itself and through a wrapper, and is listed once.
                network = module.module if isinstance(module, _WRAPPERS) else module
                name = next((s.name for s in list(self.seen.values()) if s.layers == hash(layers)), None)
                name = name or type(network).__name__
                seen.layers, seen.name = hash(layers), name if self._accelerate_now(module, name) else None
        return seen

    def _accelerate_now(self, model: nn.Module, name: str) -> bool:
        entry = self.session.log.entry("models", name)
        stock_modules = [module for _, module in model.named_modules() if not is_overridden(module)]
        self.changed.update({id(module): module for module in stock_modules})
        try:
            layers = explain(accelerate(model)).layers
        except Exception as error:  # such as a wrapper whose attributes are not those of an ordinary module
            entry.fall_back(f"accelerate raised {summary(error)}")
            return False
        left = [layer for layer in layers if not layer.replaced and ("Conv" in layer.kind or "Norm" in layer.kind)]
        for (kind, reason), count in Counter((layer.kind, layer.reason) for layer in left).items():
            entry.note(f"{count} {kind} left to torch: {reason}")
        return True

    def _checking_call(self, entry: Entry) -> Callable[..., Any]:
        """Checks each largest part that runs none of the program's own code, since that must not run twice."""

        def call(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            if is_compiler_active() or kwargs or not all(isinstance(arg, Tensor) for arg in args):
                return self.original(module, *args, **kwargs)
            if not (is_overridden(module) and may_start_region(module)):
                return self.original(module, *args, **kwargs)
            self.hook.call = self.original
            try:
                with checking(self.session, entry) as record:
                    found = _outputs_and_gradient(copy.deepcopy(module), args)
                    expected = _outputs_and_gradient(restore(copy.deepcopy(module)), args)
                    record(compare(found[0], expected[0], "the output"))
                    entry.difference.add(compare(found[1], expected[1], "the gradient", _GRADIENT_ROUNDING))
                return self.original(module, *args)
            finally:
                self.hook.call = call

        never_compile(call)
        return call


def _can_check() -> bool:
    return threading.current_thread() is threading.main_thread() and not (is_recording() or is_transforming())


def _outputs_and_gradient(module: nn.Module, args: tuple[Any, ...]) -> tuple[Any, Tensor | None]:
    """The gradient is one vector for all parameters, since that of a bias before a norm is rounding error alone."""
    with isolated(*leaves(args)):
        outputs = module(*copies(args, keeps_requires_grad=False))
        tensors = [as_plain_tensor(t) for t in leaves(outputs) if isinstance(t, Tensor) and t.requires_grad]
        if not tensors:
            return outputs, None
        loss: Any = sum((tensor.float() - 0.5).square().mean() for tensor in tensors)
        parameters = [parameter for parameter in module.parameters() if parameter.requires_grad]
        gradients = torch.autograd.grad(loss, parameters, materialize_grads=True)
    return copies(outputs), torch.cat([as_plain_tensor(gradient).flatten() for gradient in gradients])
