"""What fastcore's optimizers add to torch's: unscaling, clipping and a schedule, all inside the step."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch
from torch import Tensor
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks

from fastcore._backends.schedule import Schedule
from fastcore._ops.step import shape_mismatch, take_step
from fastcore._ops.step.spec import Group, Guard

SCHEDULE_KEY = "fused_schedule"
SCHEDULE_VERSION = 1

_Step = TypeVar("_Step", bound=Callable[..., Any])


def _hooked_on_demand(step: _Step) -> _Step:
    """torch's wrapper for hooks and the profiler costs as much as a small model's step, so it runs only for them."""
    hooked = torch.optim.Optimizer.profile_hook_step(step)

    @functools.wraps(step)
    def choose(self: Any, *args: Any, **kwargs: Any) -> Any:
        watched = (
            self._optimizer_step_pre_hooks
            or self._optimizer_step_post_hooks
            or _global_optimizer_pre_hooks
            or _global_optimizer_post_hooks
            or torch._C._autograd._profiler_enabled()
        )
        # torch wraps a subclass's own step itself.
        return (hooked if watched and type(self).step is outer else step)(self, *args, **kwargs)

    outer: Any = torch._disable_dynamo(choose)
    outer.hooked = True
    return cast(_Step, outer)


class FusedOptimizer(torch.optim.Optimizer):
    """Goes before a torch optimizer among the bases, and replaces its arithmetic."""

    grad_norm: Tensor | None = None  # of the last step, before clipping; only with max_grad_norm

    _per_element: tuple[str, ...]  # the keys of the state that have their parameter's shape
    _hallmark: str  # a key of the groups that no other kind of optimizer has
    _max_grad_norm: float | None = None
    _schedule: Schedule | None = None
    _loaded_schedule: dict[str, Any] | None = None  # kept for a scheduler that is built after the load

    @staticmethod
    def _describe(group: dict[str, Any]) -> Group:
        raise NotImplementedError

    @property
    def max_grad_norm(self) -> float | None:
        """The norm that the step clips the gradients to, or ``None``. It may be changed between steps."""
        return self._max_grad_norm

    @max_grad_norm.setter
    def max_grad_norm(self, value: float | None) -> None:
        if value is not None and not value > 0:
            raise ValueError(f"max_grad_norm must be positive, or None for no clipping; got {value}")
        self._max_grad_norm = None if value is None else float(value)

    @property
    def _step_supports_amp_scaling(self) -> bool:
        """GradScaler then sets `grad_scale` and `found_inf`, and leaves the rest to the step."""
        return self.defaults.get("fused") is not False and not self.defaults["differentiable"]

    @_step_supports_amp_scaling.setter
    def _step_supports_amp_scaling(self, value: bool) -> None:
        pass  # torch's constructors set it for fused=True

    @_hooked_on_demand
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Take one step, and advance a fused schedule. Returns what ``closure`` returns."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        schedule = self._schedule if self._schedule and self._schedule.drives_step() else None
        found_inf = getattr(self, "found_inf", None)
        if found_inf is not None and not isinstance(found_inf, Tensor):  # GradScaler's sum over no gradients
            found_inf = None
        guard = Guard(getattr(self, "grad_scale", None), found_inf, self._max_grad_norm or 0.0)
        self.grad_norm = take_step([self._describe(group) for group in self.param_groups], self.state, schedule, guard)
        self._loaded_schedule = None
        return loss

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        super().add_param_group(param_group)
        if self._schedule:
            self._schedule.bind(self.param_groups)

    def state_dict(self) -> dict[str, Any]:
        state = super().state_dict()
        for group in state["param_groups"]:
            # The kernels count on the GPU. torch expects that only when asked, and would sync on each count.
            for index in () if group.get("capturable") or group.get("fused") else group["params"]:
                own = state["state"].get(index, {})
                if isinstance(own.get("step"), Tensor) and own["step"].is_cuda:
                    state["state"][index] = own | {"step": own["step"].cpu()}
        if schedule := self._schedule:
            for group in state["param_groups"]:
                group["lr"] = float(group["lr"])
            state[SCHEDULE_KEY] = {
                "version": SCHEDULE_VERSION,
                "curve": dict(schedule.shape),
                "bases": list(schedule.bases),
                "position": schedule.position,
            }
        elif self._loaded_schedule:
            state[SCHEDULE_KEY] = self._loaded_schedule
        return state

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        saved = state_dict.get(SCHEDULE_KEY)
        if saved is not None and saved.get("version") != SCHEDULE_VERSION:
            raise ValueError(
                f"this state's fused schedule has format version {saved.get('version')}, but this release of "
                f"fastcore reads version {SCHEDULE_VERSION}; upgrade fastcore-train"
            )
        schedule, self._schedule = self._schedule, None  # or it would overwrite the loaded rates
        try:
            super().load_state_dict(state_dict)
        finally:
            self._schedule = schedule
        self._loaded_schedule = saved
        if schedule:
            self._fuse(schedule, resume=True)

    def __getstate__(self) -> dict[str, Any]:
        ours = ("_schedule", "_loaded_schedule", "_max_grad_norm")
        return super().__getstate__() | {name: getattr(self, name) for name in ours}

    def __setstate__(self, state: dict[str, Any]) -> None:
        # load_state_dict ends here, after its hooks have run and before anything has changed.
        if any(self._hallmark not in group for group in state["param_groups"]):
            raise ValueError(f"this is not the state of {type(self).__name__}: its groups lack {self._hallmark!r}")
        for param, entries in state["state"].items():
            for key, value in entries.items() if isinstance(param, Tensor) else ():
                if key in self._per_element and value is not None and value.shape != param.shape:
                    raise shape_mismatch(param, value, key)
                if key == "step" and isinstance(value, Tensor) and value.numel() != 1:
                    raise ValueError(f"a parameter's 'step' must be a single number; got shape {tuple(value.shape)}")
        super().__setstate__(state)
        if self._schedule:
            self._schedule.bind(self.param_groups)

    def _fuse(self, schedule: Schedule, resume: bool, new: bool = False) -> None:
        """Run `schedule` in the step. With `resume`, it continues a loaded one of the same curve."""
        saved, self._loaded_schedule = self._loaded_schedule, None
        rates = [float(group["lr"]) for group in self.param_groups]
        self._schedule = schedule
        schedule.bind(self.param_groups)
        # A rate set by hand between the load and a new scheduler asks for a new schedule, as when fine-tuning.
        if resume and saved and schedule.continues(saved["curve"]):
            if not new or Schedule(saved["curve"], saved["bases"], saved["position"]).gives(rates):
                bases = saved["bases"] + schedule.bases[len(saved["bases"]) :]
                schedule.change(shape=saved["curve"], bases=bases, position=saved["position"])
        elif resume and schedule.shape["kind"] == "cosine":
            schedule.pass_through(rates)
