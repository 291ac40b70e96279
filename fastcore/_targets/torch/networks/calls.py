"""What a network does when it is called, and what each module does that is called inside it."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from fastcore._compat.dispatch import call_taking_ops, why_ops_are_not_taken
from fastcore._compat.module_calls import WHY_HOOKS_ARE_HIDDEN, are_modules_watched, children_unless_customized
from fastcore._compat.saved_tensors import WHY_SAVING_IS_HIDDEN, is_in_checkpoint
from fastcore._compat.tracing import is_followed, is_recording, is_transforming
from fastcore._ops.convolution.table import SMALL
from fastcore._ops.select import cpu_implementation
from fastcore._targets.torch.networks import plan as plans
from fastcore._targets.torch.networks.known import NORMS, PLAIN_LAYERS, Known, are_functions_stock, known
from fastcore._targets.torch.networks.replay import Replay
from fastcore._targets.torch.networks.state import Call, current, is_plain, run_in
from fastcore._targets.torch.networks.steps import on_plain_tensor, wrapper_of
from fastcore._tree import as_plain_tensor

# On less, a network that shrinks its input has few layers that gain, and hundreds that each cost a look.
MIN_SHRINKING_INPUT = 1 << 14
_RETRY = 64  # an idle network or part is tried again after this many calls, since its layers may have changed
_IDLE_PART = Call.idle()


class Network:
    """What is remembered of a module that has been called from outside any other."""

    _all: dict[int, Network] = {}  # noqa: RUF012  # by id, since a module's class may define equality

    def __init__(self, module: nn.Module) -> None:
        self._reference = weakref.ref(module, functools.partial(self._all.pop, id(module)))
        self._latest: dict[object, tuple[int, Call]] = {}  # with its input's size, by all else that decides what runs
        self.calls = 0
        self.name: str | None = None  # in the patch's report

    @classmethod
    def of(cls, module: nn.Module) -> Network:
        return cls._all.get(id(module)) or cls._all.setdefault(id(module), cls(module))

    def choose_call(self, module: nn.Module, args: Any, kwargs: Any) -> Call:
        """A new call, or an earlier one that is idle: nothing was replaced in it, and this input is no larger.

        Looking at each layer again would only slow a small network.
        """
        inputs = [each for each in (*args, *kwargs.values()) if isinstance(each, Tensor)]
        self.calls += 1
        # On MetaTensors, a plan is faster at any size. A tracer would warn of each look at a size.
        if not inputs or not all(map(is_plain, inputs)) or is_followed():
            return Call()
        training = getattr(module, "training", False)  # which a frozen TorchScript module lacks
        modes = training, torch.is_grad_enabled(), torch.is_autocast_enabled("cpu"), cpu_implementation("norm")
        key = *modes, *((each.dtype, each.device, each.is_contiguous()) for each in inputs)
        size, (largest, call) = sum(map(Tensor.numel, inputs)), self._latest.get(key, (-1, None))
        call = call if size <= largest and self.calls % _RETRY else None
        if not call or not call.is_idle:
            shapes = [each.shape for each in inputs if each.is_cpu]
            self._latest[key] = size, (call := Call(shapes, call))
            if size < MIN_SHRINKING_INPUT and (entry := known(type(module))) and entry.shrinks:
                call.note("network", False, SMALL)
                call.is_idle = True
        return call


def run_network(call: Call, stock: Callable[..., Any], module: nn.Module, args: Any, kwargs: Any) -> Any:
    """Run a module that is called from outside any other. `stock` is torch's call of it."""
    if is_recording() or is_transforming():
        call.notes.add("torch is tracing or transforming the call")
        return stock(*args, **kwargs)
    before, current.call = current.call, call
    try:
        if call.is_idle:
            return _run_idle(stock, module, args) if not kwargs and _is_on_gpu(args) else stock(*args, **kwargs)
        if reason := why_ops_are_not_taken():
            call.notes.add(f"convolutions and lone norms are left to torch, as {reason}")
        if reason := WHY_HOOKS_ARE_HIDDEN or WHY_SAVING_IS_HIDDEN:
            call.notes.add(f"no layers are fused, as {reason}")
        call.is_in_checkpoint = not WHY_SAVING_IS_HIDDEN and is_in_checkpoint()
        # No op is replaced on a GPU, where the trip through the dispatcher would only cost the host time.
        result = call_taking_ops(not _is_on_gpu(args), run_module, stock, module, args, kwargs)
        call.is_idle = not call.replaced
        return result
    finally:
        current.call = before


def _run_idle(stock: Callable[..., Any], module: nn.Module, args: Any) -> Any:
    """A network that is one chain of layers costs a GPU's host less by a bare plan than by torch's nested calls."""
    entry = known(type(module))
    is_chain = entry and ((entry.chain and not entry.forward) or isinstance(module, nn.Sequential))
    if is_chain and len(args) == 1 and _may_fuse():
        plan, modules, _ = plans.read(module, set(), is_bare=True)
        if plan.chains[0]:
            return plan.run(0, modules, *args)
    return stock(*args)


def run_module(stock: Callable[..., Any], module: nn.Module, args: Any, kwargs: Any) -> Any:
    """Run a module inside a network: by its plan, or else as it is written."""
    call = current.call
    if call is None or call.is_idle or (type(module) in PLAIN_LAYERS and not call.region):
        return stock(*args, **kwargs)
    if call.region:
        plan, modules, places = call.region
        place = None if kwargs else places.get(id(module))
        return stock(*args, **kwargs) if place is None else plan.run(place, modules, *args)
    key, replaced, start = id(module), call.replaced, len(call.left)
    if (left := call.idle_parts.get(key)) is None:
        result = _run_part(call, stock, module, args, kwargs)
    else:
        call.left += left
        result = run_in(_IDLE_PART, False, stock, *args, **kwargs)
    if call.replaced > replaced:
        call.busy_parts.add(key)
    call.left_by_part[key] = call.left[start:]
    return result


def _run_part(call: Call, stock: Callable[..., Any], module: nn.Module, args: Any, kwargs: Any) -> Any:
    entry = known(type(module))
    if entry and entry.replacement and _may_replace(module, entry):
        fused = functools.partial(entry.replacement, module)
    elif not entry or entry.replacement or kwargs or not _may_fuse():
        return stock(*args, **kwargs)
    else:
        region = plan, modules, _ = plans.read(module, call.notes)
        fused = functools.partial(plan.run, 0, modules)
        # Any other subclass of Tensor runs code of its own on each tensor.
        is_region = plan.is_region and len(modules) > 1 and args
        if is_region and (all(map(is_plain, args)) or _is_one_wrapper(*args)) and not is_in_checkpoint():
            call.region = region
            try:
                return on_plain_tensor(fused, *args)
            finally:
                call.region = call.deferred_norm = call.norm_output = call.passed_input = None
        if not plan.chains[0]:
            return stock(*args)
    if not is_in_checkpoint():
        result = fused(*args, **kwargs)
    else:  # a GPU gains too little for what the record costs the host
        replay = None if _is_on_gpu((*args, *kwargs.values())) else Replay.of_running_checkpoint()
        result = replay.record(fused, module, args, kwargs) if replay else NotImplemented
    return stock(*args, **kwargs) if result is NotImplemented else result


def keeps_samples_apart(module: Any) -> bool:
    """Whether it is a network that gives each sample the same result in any batch, and in which no code can tell."""
    is_bare = isinstance(module, nn.Module) and not isinstance(module, nn.Sequential) and _may_fuse()
    if not is_bare or torch.is_grad_enabled():
        return False
    plan, modules, _ = plans.read(module, set())
    is_network = plan.is_region and len(modules) > 1  # a lone layer may work in place, or take the batch for channels
    return is_network and not any(each is not None and _may_mix_samples(each) for each in modules)


def _may_mix_samples(layer: Any) -> bool:
    has_no_running_statistics = NORMS.get(type(layer), ("",))[0] == "batch" and layer.running_mean is None
    is_along_batch = isinstance(layer, (nn.Flatten, nn.LayerNorm)) or vars(layer).get("dim", 1) != 1
    return layer.training or has_no_running_statistics or is_along_batch


def _is_one_wrapper(first: Any, *others: Any) -> bool:
    return not others and wrapper_of(type(first)) is not None


def _is_on_gpu(args: Any) -> bool:
    return bool(args) and isinstance(args[0], Tensor) and as_plain_tensor(args[0]).is_cuda


def _may_fuse() -> bool:
    if WHY_HOOKS_ARE_HIDDEN or WHY_SAVING_IS_HIDDEN or are_modules_watched():
        return False
    return not is_followed() and are_functions_stock()


def _may_replace(layer: nn.Module, entry: Known) -> bool:
    reason = entry.upstream.reason
    if not reason and not (_may_fuse() and children_unless_customized(layer) is not None):
        reason = "it has hooks or a method of its own"
    if reason:
        current.call.note(f"{type(layer).__name__} module", False, reason)
    return not reason
