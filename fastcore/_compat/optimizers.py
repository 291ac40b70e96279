"""The private names of torch's optimizers and schedulers that fastcore's subclasses need."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch
from torch import Tensor
from torch.optim.optimizer import Optimizer, _global_optimizer_post_hooks, _global_optimizer_pre_hooks

LAST_LR_ATTRIBUTE = "_last_lr"  # a scheduler's current rates, which MONAI's and ignite's handlers read directly

_Step = TypeVar("_Step", bound=Callable[..., Any])


def with_step_hooks(step: _Step) -> _Step:
    """Decorate an optimizer's `step` to run step hooks and show in the profiler, and to stay out of compiled graphs.

    torch's own wrapper for this costs as much as a small model's step, so it is entered only while a hook is
    registered or the profiler is on.
    """
    hooked_step = Optimizer.profile_hook_step(step)

    def is_torchs_wrapper(function: Any) -> bool:
        return getattr(function, "__code__", None) is hooked_step.__code__

    @functools.wraps(step)
    def dispatch(self: Any, *args: Any, **kwargs: Any) -> Any:
        is_observed = (
            self._optimizer_step_pre_hooks
            or self._optimizer_step_post_hooks
            or _global_optimizer_pre_hooks
            or _global_optimizer_post_hooks
            or torch._C._autograd._profiler_enabled()
        )
        # If torch has wrapped a subclass's `step`, that wrapper has run the hooks already.
        if is_observed and not is_torchs_wrapper(inspect.unwrap(type(self).step, stop=is_torchs_wrapper)):
            return hooked_step(self, *args, **kwargs)
        return step(self, *args, **kwargs)

    decorated: Any = torch._disable_dynamo(dispatch)
    decorated.hooked = True  # or `Optimizer.__init__` would wrap it again
    return cast(_Step, decorated)


def scheduler_step_wrapper(optimizer: Optimizer) -> Any:
    """The function that an `LRScheduler`'s constructor has put in place of `optimizer.step`, or None.

    It is the only trace that building a scheduler is sure to leave on the optimizer.
    """
    step = optimizer.__dict__.get("step")
    return step if hasattr(step, "_wrapped_by_lr_sched") else None


def scheduler_progress(last_epoch: int, rates: list[float]) -> dict[str, Any]:
    """The private entries of a scheduler's `state_dict` once it has stepped to `last_epoch` and set `rates`."""
    return {"_step_count": last_epoch + 1, LAST_LR_ATTRIBUTE: rates}


def in_place_write_count(tensor: Tensor) -> int:
    """A number that grows whenever a torch op writes to the tensor or to a view of it."""
    return tensor._version
