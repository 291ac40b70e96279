"""What fastcore's optimizers add to torch's: a compiled step that also clips, unscales and runs a fused schedule."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fastcore._compat.optimizers import scheduler_step_wrapper, with_step_hooks
from fastcore._ops.step import shape_mismatch
from fastcore._ops.step.schedule import Schedule
from fastcore._targets.torch.optimizers import Step, with_step_counts_on_host

SCHEDULE_KEY = "fused_schedule"
SCHEDULE_VERSION = 1
HANDED_OVER_KEY = "handed_over_schedule"

# These are set on each instance, and not on the class. Lightning wraps an optimizer in an object of a subclass, which
# forwards only the attributes that its class lacks.
_PICKLED_DEFAULTS = {
    "_max_grad_norm": None,
    "_schedule": None,
    "_loaded_schedule": None,
    "_schedule_start": None,
    "_has_other_scheduler": False,
    "_handed_over_settings": None,
}
_DEFAULTS = _PICKLED_DEFAULTS | {"grad_norm": None, "_saw_step_wrapper": False, "_removed_step_wrapper": None}


class FusedOptimizer(torch.optim.Optimizer):
    """A mixin that comes before a torch optimizer among the bases, and replaces its `step`."""

    _target: Step
    _required_group_key: str  # a key of each parameter group that no other kind of optimizer has

    grad_norm: Tensor | None  # the last step's gradient norm before clipping, if `max_grad_norm` is set
    _max_grad_norm: float | None
    _schedule: Schedule | None
    _loaded_schedule: dict[str, Any] | None  # from `load_state_dict`, for a scheduler that is built after the load
    _schedule_start: tuple[int, list[float]] | None  # `_progress` when the schedule was attached
    _has_other_scheduler: bool  # an ordinary scheduler has been built on this optimizer too
    _handed_over_settings: dict[str, Any] | None  # those of a fused schedule that another scheduler took over from
    _saw_step_wrapper: bool
    _removed_step_wrapper: Any

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        optimizer = super().__new__(cls)
        optimizer.__dict__.update(_DEFAULTS)
        return optimizer

    @property
    def max_grad_norm(self) -> float | None:
        """The global norm that each step clips the gradients to, or ``None``. It may be changed between steps."""
        return self._max_grad_norm

    @max_grad_norm.setter
    def max_grad_norm(self, value: float | None) -> None:
        if value is not None and not value > 0:
            raise ValueError(f"max_grad_norm must be positive, or None for no clipping; got {value}")
        self._max_grad_norm = None if value is None else float(value)

    @with_step_hooks
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update every parameter that has a gradient, and advance a fused schedule.

        Args:
            closure: a function that computes the loss and its gradients. It is called first.

        Returns:
            What ``closure`` returned, or ``None`` without one.
        """
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        schedule = self._schedule
        if schedule and (not schedule.is_in_sync(self.param_groups) or self._has_new_scheduler()):
            schedule = self._schedule_after_outside_change()
        self.grad_norm = self._target.step(self, schedule, self._max_grad_norm or 0)
        self._loaded_schedule = None
        return loss

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Add a parameter group. Under a fused schedule it joins at the current step, with its ``lr`` as base rate.

        Args:
            param_group: ``"params"``, and any options that differ from the optimizer's.
        """
        self._sync_schedule()
        super().add_param_group(param_group)
        self._sync_schedule()

    def state_dict(self) -> dict[str, Any]:
        """The optimizer's state, which torch's class loads too.

        Returns:
            torch's ``"state"`` and ``"param_groups"``, and the position of a fused schedule if there is one.
        """
        schedule = self._sync_schedule()
        state = with_step_counts_on_host(super().state_dict())
        if schedule:
            for group in state["param_groups"]:
                group["lr"] = float(group["lr"])
            state[SCHEDULE_KEY] = {
                "version": SCHEDULE_VERSION,
                "curve": dict(schedule.settings),
                "bases": list(schedule.bases),
                "position": schedule.position,
            }
        elif self._handed_over_settings:
            state[HANDED_OVER_KEY] = dict(self._handed_over_settings)
        elif self._loaded_schedule:
            state[SCHEDULE_KEY] = self._loaded_schedule
        return state

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load a state. One that does not fit raises ``ValueError``, and nothing changes.

        Args:
            state_dict: from this class or torch's. It also resumes a fused schedule that has the saved arguments.
        """
        saved = state_dict.get(SCHEDULE_KEY)
        if saved is not None and saved.get("version") != SCHEDULE_VERSION:
            raise ValueError(
                f"this state's fused schedule has format version {saved.get('version')}, but this release of "
                f"fastcore reads version {SCHEDULE_VERSION}; upgrade fastcore-train"
            )
        schedule = self._sync_schedule()
        self._schedule = None  # or `__setstate__` would overwrite the loaded rates with the schedule's
        try:
            super().load_state_dict(state_dict)
        finally:
            self._schedule = schedule
        self._loaded_schedule, handed_over = saved, state_dict.get(HANDED_OVER_KEY)
        if not schedule:
            self._handed_over_settings = handed_over or self._handed_over_settings
        elif handed_over and schedule.has_settings(handed_over):
            self._hand_over(schedule)
        else:
            self._bind_schedule(schedule, resume=True, is_new=False)

    def __getstate__(self) -> dict[str, Any]:
        self._sync_schedule()
        return super().__getstate__() | {name: getattr(self, name) for name in _PICKLED_DEFAULTS}

    def __setstate__(self, state: dict[str, Any]) -> None:
        # torch's load_state_dict ends here too, after its pre-hooks have run and before anything has changed.
        required = self._required_group_key
        if any(required not in group for group in state["param_groups"]):
            raise ValueError(f"this is not the state of {type(self).__name__}: its groups lack {required!r}")
        for param, entries in state["state"].items():
            for key, value in entries.items() if isinstance(param, Tensor) else ():
                if key in self._target.moments and value is not None and value.shape != param.shape:
                    raise shape_mismatch(param, value, key)
                if key == "step" and isinstance(value, Tensor) and value.numel() != 1:
                    raise ValueError(f"a parameter's 'step' must be a single number; got shape {tuple(value.shape)}")
        # pickle's oldest protocols do not call `__new__`.
        super().__setstate__(_DEFAULTS | state if not hasattr(self, "_schedule") else state)
        if self._schedule:
            self._schedule.bind(self.param_groups)

    def _attach_schedule(self, schedule: Schedule, resume: bool) -> None:
        """Run a new scheduler's `schedule` in the step, in place of any earlier one."""
        if self._schedule:
            self._detach_schedule(self._schedule)
        # torch's schedulers wrap `step` only if it is not wrapped yet. Unwrapping it lets the next one be noticed.
        wrapper = scheduler_step_wrapper(self)
        if wrapper and wrapper.__wrapped__ is type(self).step:
            self._removed_step_wrapper = self.__dict__.pop("step")
        self._saw_step_wrapper = scheduler_step_wrapper(self) is not None
        self._has_other_scheduler, self._handed_over_settings = wrapper is not None, None
        self._bind_schedule(schedule, resume, is_new=True)
        self._schedule_start = self._progress(schedule)

    def _detach_schedule(self, schedule: Schedule) -> None:
        schedule.detach()
        if self._removed_step_wrapper:
            self.__dict__.setdefault("step", self._removed_step_wrapper)
        self._schedule = self._removed_step_wrapper = None

    def _bind_schedule(self, schedule: Schedule, resume: bool, is_new: bool) -> None:
        """Make `schedule` write the groups' rates. With `resume`, it continues from what was last loaded."""
        saved, self._loaded_schedule = self._loaded_schedule, None
        rates = [float(group["lr"]) for group in self.param_groups]
        self._schedule = schedule
        schedule.bind(self.param_groups)
        if resume and saved and schedule.has_settings(saved["curve"]):
            # Rates set by hand between the load and a new scheduler ask for a fresh schedule, as when fine-tuning.
            if not is_new or Schedule(saved["curve"], saved["bases"], saved["position"]).has_rates(rates):
                bases = (saved["bases"] + schedule.bases[len(saved["bases"]) :])[: len(rates)]
                schedule.update(settings=saved["curve"], bases=bases, position=saved["position"])
        elif resume and schedule.settings["kind"] == "cosine":
            schedule.rescale_to(rates)

    def _progress(self, schedule: Schedule) -> tuple[int, list[float]]:
        return schedule.position, [float(group.get("initial_lr", 0)) for group in self.param_groups]

    def _has_new_scheduler(self) -> bool:
        return "step" in self.__dict__ and not self._saw_step_wrapper and scheduler_step_wrapper(self) is not None

    def _sync_schedule(self) -> Schedule | None:
        """Catch up with edits of `param_groups` and with other schedulers. Returns the schedule if it is still fused.

        Another scheduler takes over once it changes a rate, or at once if it is built after training has begun. One
        that is built up front, as `SWALR` usually is, may be meant for later.
        """
        schedule = self._schedule
        if schedule is None or schedule.is_detached:
            self._schedule = None
            return None
        schedule.follow_groups(self.param_groups)
        if self._has_new_scheduler():
            self._saw_step_wrapper = self._has_other_scheduler = True
            if self._progress(schedule) != self._schedule_start:
                self._hand_over(schedule)
                return None
            if not schedule.overwritten_groups():
                schedule.seek(schedule.position)  # its constructor has assigned the rates that were there
        if self._has_other_scheduler and not self._is_paused(schedule) and schedule.overwritten_groups():
            self._hand_over(schedule)
        return self._schedule

    def _hand_over(self, schedule: Schedule) -> None:
        self._detach_schedule(schedule)
        self._handed_over_settings = schedule.settings
        warnings.warn(
            "another scheduler has taken over this optimizer, so its fused scheduler is now an ordinary one, which "
            "advances only when its step() is called. To do this without a warning, call its unfuse() first.",
            stacklevel=2,
        )

    def _is_paused(self, schedule: Schedule) -> bool:
        # torch.distributed.checkpoint creates the state with a step at rate 0, and then puts the rates back.
        return not schedule.is_in_sync(self.param_groups) and all(group["lr"] == 0 for group in self.param_groups)

    def _schedule_after_outside_change(self) -> Schedule | None:
        """The schedule for this step to run, if any. It raises if the step would ignore a rate that was set by hand."""
        schedule = self._sync_schedule()
        if schedule is None or self._is_paused(schedule):
            return None
        if overwritten := schedule.overwritten_groups():
            raise RuntimeError(
                f"param_groups[{overwritten[0]}]['lr'] was set by hand or by a scheduler such as ReduceLROnPlateau, "
                "but a fused schedule sets it at each step; set scheduler.base_lrs instead, or call "
                "scheduler.unfuse() first"
            )
        schedule.seek(schedule.position)
        return schedule
