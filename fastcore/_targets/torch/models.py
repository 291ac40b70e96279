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
from fastcore._compat.torch_patch_points import is_in_backward, is_replica
from fastcore._compat.tracing import is_compiler_active, is_recording, is_transforming, never_compile
from fastcore._targets.compare import compare, copies, isolated
from fastcore._targets.target import Observer, Reporter, summary
from fastcore._tree import as_plain_tensor, leaves
from fastcore.nn import accelerate, explain, restore
from fastcore.nn._accelerate import is_replaceable
from fastcore.nn._known import may_start_region

_WRAPPERS = (nn.DataParallel, nn.parallel.DistributedDataParallel)
_GRADIENT_ROUNDING = 2e-2  # rounding moves a few values across an activation's kink, and each changes the gradient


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


class _Models(Observer):
    part = "models"

    def hook(self, call: Callable[..., Any]) -> Any:
        self._hook = _Hook(call)
        return self._hook

    def start(self, reporter: Reporter) -> None:
        self.reporter = reporter
        self.seen: dict[int, _Seen] = {}  # by id, since a module's class may define equality
        self.changed: weakref.WeakValueDictionary[int, nn.Module] = weakref.WeakValueDictionary()
        reporter.at_uninstall(self.stop)
        never_compile(_Hook.__init__)

    def stop(self) -> None:
        for module in list(self.changed.values()):
            remove_override(module)

    def intercept(self, reporter: Reporter, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        # What a checkpoint recomputes in the backward pass must run as it did the first time.
        if not reporter.is_enabled("models") or is_in_backward() or is_replica(module):
            return self.original(module, *args, **kwargs)
        seen, outermost = self._accelerate(module), self._hook.call
        # A module without parameters, such as a loss, is not timed as a model.
        is_timed = seen.name or seen.has_parameters
        before = reporter.switch_to("models") if is_timed else None
        # Training and inference run different code, so each has its own first calls.
        is_checked = (
            seen.name and _can_check() and reporter.named(f"{seen.name} {torch.is_grad_enabled()}").takes_check()
        )
        self._hook.call = self._checking_call(reporter.named(seen.name)) if seen.name and is_checked else self.original
        try:
            return self._hook.call(module, *args, **kwargs)
        finally:
            self._hook.call = outermost
            if seen.name:
                reporter.named(seen.name).count()
            if is_timed:
                reporter.switch_to(before)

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
        reporter = self.reporter.named(name)
        stock_modules = [module for _, module in model.named_modules() if not is_overridden(module)]
        self.changed.update({id(module): module for module in stock_modules})
        try:
            layers = explain(accelerate(model)).layers
        except Exception as error:  # such as a wrapper whose attributes are not those of an ordinary module
            reporter.count(f"accelerate raised {summary(error)}")
            return False
        left = [layer for layer in layers if not layer.replaced and ("Conv" in layer.kind or "Norm" in layer.kind)]
        for (kind, reason), count in Counter((layer.kind, layer.reason) for layer in left).items():
            reporter.note(f"{count} {kind} left to torch: {reason}")
        return True

    def _checking_call(self, reporter: Reporter) -> Callable[..., Any]:
        """Checks each largest part that runs none of the program's own code, since that must not run twice."""

        def call(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            if is_compiler_active() or kwargs or not all(isinstance(arg, Tensor) for arg in args):
                return self.original(module, *args, **kwargs)
            if not (is_overridden(module) and may_start_region(module)):
                return self.original(module, *args, **kwargs)
            self._hook.call = self.original
            try:
                with reporter.checking() as record:
                    found = _outputs_and_gradient(copy.deepcopy(module), args)
                    expected = _outputs_and_gradient(restore(copy.deepcopy(module)), args)
                    difference = compare(found[0], expected[0], "the output")
                    difference.add(compare(found[1], expected[1], "the gradient", _GRADIENT_ROUNDING))
                    record(difference)
                return self.original(module, *args)
            finally:
                self._hook.call = call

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


_Models("torch.nn.modules.module:Module._wrapped_call_impl")
