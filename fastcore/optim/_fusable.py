"""Lets a torch scheduler run inside the optimizer's step, while keeping its attributes and its state's format."""

from __future__ import annotations

from typing import Any

import torch
from torch.optim.lr_scheduler import LRScheduler

from fastcore._compat.optimizers import LAST_LR_ATTRIBUTE, scheduler_progress
from fastcore._ops.step.curve import LOADED_CYCLE_KEYS
from fastcore._ops.step.schedule import Schedule
from fastcore.optim._base import FusedOptimizer

# Parameter groups, each with its rate before and after a scheduler's constructor set it.
_OverwrittenRates = tuple[tuple[dict[str, Any], float, float], ...]


class ScheduleAttribute:
    """A scheduler's attribute that is stored in its `Schedule` while it is fused, and on the instance otherwise."""

    def __init__(self, field: str) -> None:
        self.field = field  # "bases", "position", or a key of the schedule's settings

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name

    def __get__(self, scheduler: Any, owner: type) -> Any:
        if scheduler is None:
            return self
        if schedule := scheduler._schedule:
            return schedule.settings[self.field] if self.field in schedule.settings else getattr(schedule, self.field)
        try:
            return scheduler.__dict__[self.name]
        except KeyError:
            raise AttributeError(self.name) from None

    def __set__(self, scheduler: Any, value: Any) -> None:
        if self.field == "position" and scheduler._schedule and value < 0:
            scheduler._unfuse_if_restarted_by_another_scheduler()
        if scheduler._schedule and scheduler._synced_schedule():
            scheduler._update_schedule({self.name: value})
        else:
            scheduler.__dict__[self.name] = value


class FusableScheduler(LRScheduler):
    """A mixin to list before a torch scheduler. A subclass calls `_fuse` if `fused=True`, and `__init__` if not."""

    _curve_kind: str  # the "kind" of its settings in fastcore/_ops/step/curve.py
    _rate_methods: tuple[str, ...] = ("get_lr",)  # a fused step bypasses these, so a subclass must not override them
    _schedule: Schedule | None = None
    _handed_over = False  # it was fused until another scheduler took over. Its saved state says so too.
    _overwritten_rates: _OverwrittenRates = ()  # loaded rates, for `load_state_dict` to restore

    base_lrs: Any = ScheduleAttribute("bases")
    last_epoch: Any = ScheduleAttribute("position")

    def __init__(self, optimizer: torch.optim.Optimizer, *arguments: Any) -> None:
        scheduled_rates = _scheduled_rates(optimizer)
        super().__init__(optimizer, *arguments)
        self._record_overwritten(scheduled_rates)

    def __getattr__(self, name: str) -> Any:
        if name == LAST_LR_ATTRIBUTE and self._schedule:
            return self.get_last_lr()
        raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")

    @classmethod
    def _schedule_fields(cls) -> dict[str, str]:
        """The name of each `ScheduleAttribute`, and its field."""
        members = ((name, getattr(cls, name)) for name in dir(cls))
        return {name: member.field for name, member in members if isinstance(member, ScheduleAttribute)}

    def _fuse(self, optimizer: torch.optim.Optimizer, last_epoch: int, **attributes: Any) -> None:
        """The constructor for `fused=True`."""
        if not isinstance(optimizer, FusedOptimizer):
            kind = type(optimizer)
            raise TypeError(
                f"fused=True runs the schedule inside the optimizer's step, which {kind.__module__}.{kind.__name__} "
                "cannot do; use fastcore.optim's Adam, AdamW or SGD, or fused=False"
            )
        fastcore_class = next(cls for cls in type(self).__mro__ if "_curve_kind" in vars(cls))
        for name in self._rate_methods:
            if getattr(type(self), name) is not getattr(fastcore_class, name):
                raise TypeError(
                    f"{type(self).__name__} overrides {name}, which a fused step never calls; use fused=False"
                )
        from_start, groups = last_epoch == -1, optimizer.param_groups
        if not from_start and any("initial_lr" not in group for group in groups):
            raise KeyError(
                f"last_epoch={last_epoch} needs 'initial_lr' in each group; load the optimizer's state first"
            )
        # Only torch's CosineAnnealingLR starts from the current rate, whatever an earlier one left in "initial_lr".
        key = "lr" if from_start and self._curve_kind == "cosine" else "initial_lr"
        fields, scheduled_rates = self._schedule_fields(), _scheduled_rates(optimizer)
        settings = {"kind": self._curve_kind} | {fields[name]: value for name, value in attributes.items()}
        self._schedule = Schedule(settings, [group.get(key, group["lr"]) for group in groups], last_epoch + 1)
        self.optimizer = optimizer
        # A scheduler built with the default `last_epoch` takes the position that the optimizer has loaded, if any.
        optimizer._attach_schedule(self._schedule, resume=from_start)
        self._record_overwritten(scheduled_rates)

    def _owner(self) -> Any:
        """The optimizer that runs the schedule, or None if the user has put a wrapper in `self.optimizer`."""
        return self.optimizer if getattr(self.optimizer, "_schedule", None) is self._schedule else None

    def _is_fused(self) -> bool:
        """If the optimizer has detached this scheduler's schedule, become an ordinary scheduler now."""
        if self._schedule and self._schedule.is_detached:
            self._become_ordinary(self._schedule)
            self._handed_over = True
        return self._schedule is not None

    def _synced_schedule(self) -> Schedule | None:
        """The schedule, if it is still fused once the optimizer has looked at its groups and other schedulers."""
        if self._schedule and (optimizer := self._owner()):
            optimizer._sync_schedule()
        return self._schedule if self._is_fused() else None

    def _become_ordinary(self, schedule: Schedule) -> None:
        attributes = self._fused_attributes(schedule)
        del self._schedule
        self.__dict__.update(attributes)

    def _fused_attributes(self, schedule: Schedule) -> dict[str, Any]:
        """The attributes that the original scheduler would have at this point."""
        attributes = {name: getattr(self, name) for name in self._schedule_fields()}
        progress = scheduler_progress(attributes["last_epoch"], schedule.rates())
        return attributes | progress | {"base_lrs": list(schedule.bases)}

    def _update_schedule(self, attributes: dict[str, Any], **extra_settings: Any) -> None:
        schedule: Any = self._schedule
        fields = {field: attributes[name] for name, field in self._schedule_fields().items() if name in attributes}
        arguments = {field: fields.pop(field) for field in ("bases", "position") if field in fields}
        settings = schedule.settings | fields
        if {"period", "growth", "position"} & {*fields, *arguments}:  # a loaded restart cycle no longer applies
            settings = {key: value for key, value in settings.items() if key not in LOADED_CYCLE_KEYS}
        schedule.update(settings=settings | extra_settings, **arguments)

    def _unfuse_if_restarted_by_another_scheduler(self) -> None:
        """`SequentialLR` sets its members' `last_epoch` to -1, and later starts each from the initial rates."""
        optimizer = self._owner()
        if optimizer and (optimizer._has_other_scheduler or optimizer._has_new_scheduler()):
            optimizer._hand_over(self._schedule)
            self.base_lrs = [group["initial_lr"] for group in optimizer.param_groups]

    def _record_overwritten(self, scheduled_rates: list[tuple[dict[str, Any], float]]) -> None:
        rates = tuple((group, before, float(group["lr"])) for group, before in scheduled_rates)
        if any(before != after for _, before, after in rates):
            self._overwritten_rates = rates

    def _restore_overwritten(self, rates: _OverwrittenRates) -> None:
        """Put back the loaded rates that the constructor replaced, unless something has set them since."""
        # If the optimizer has loaded a state since, these groups are no longer its own, and the write is harmless.
        if all(float(group["lr"]) == after for group, _, after in rates):
            for group, before, _ in rates:
                group["lr"] = group["lr"].fill_(before) if isinstance(group["lr"], torch.Tensor) else before

    def unfuse(self) -> None:
        """Take the schedule out of the optimizer's step. From here on ``step()`` advances it, from the same point."""
        if self._is_fused() and (schedule := self._schedule):
            if optimizer := self._owner():
                schedule.follow_groups(optimizer.param_groups)
                optimizer._detach_schedule(schedule)
            else:
                schedule.detach()
            self._become_ordinary(schedule)

    def step(self, epoch: Any = None) -> None:
        """Advance the schedule. While it is fused this does nothing, since ``optimizer.step()`` advances it.

        Args:
            epoch: the position to move to, as in torch. By default, the next one.
        """
        if not self._is_fused():
            self.__dict__.pop("_overwritten_rates", None)
            super().step(epoch)

    def get_last_lr(self) -> list[Any]:
        """The current learning rates.

        Returns:
            Each parameter group's rate for the next step: a float, or a 0-d tensor if it is fused on a GPU.
        """
        if not self._is_fused():
            return super().get_last_lr()
        rates = [group["lr"] for group in self.optimizer.param_groups]
        return [rate.clone() if isinstance(rate, torch.Tensor) else rate for rate in rates]

    def get_lr(self) -> list[Any]:
        """Compute the rates for ``step()``. To read the current ones, use :meth:`get_last_lr`.

        Returns:
            A rate for each parameter group.
        """
        return self.get_last_lr() if self._is_fused() else super().get_lr()

    def state_dict(self) -> dict[str, Any]:
        """The scheduler's state.

        Returns:
            A dict in the original scheduler's format, whether this one is fused or not.
        """
        schedule = self._synced_schedule()
        state = {k: v for k, v in super().state_dict().items() if k not in ("_schedule", "_overwritten_rates")}
        return state | self._fused_attributes(schedule) if schedule else state

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load a state. The run resumes at the saved rate even if the scheduler was built after the optimizer's load.

        Args:
            state_dict: from this class, fused or not, or from the original.
        """
        if self._synced_schedule() and not state_dict.get("_handed_over"):
            self._load_fused(state_dict)
            return
        if self._schedule and (optimizer := self._owner()):
            optimizer._hand_over(self._schedule)
        self.unfuse()
        super().load_state_dict(state_dict)
        overwritten = self.__dict__.pop("_overwritten_rates", ())
        if self.last_epoch > 0 or self._handed_over:
            self._restore_overwritten(overwritten)

    def _load_fused(self, state: dict[str, Any], **extra_settings: Any) -> None:
        if missing := [name for name in self._schedule_fields() if name not in state]:
            raise ValueError(f"this is not the state of a {type(self).__name__}: it lacks {', '.join(missing)}")
        self._update_schedule(state, **extra_settings)


def _scheduled_rates(optimizer: Any) -> list[tuple[dict[str, Any], float]]:
    """Each group that a scheduler has driven before, as in a loaded state, with its current rate."""
    return [(group, float(group["lr"])) for group in getattr(optimizer, "param_groups", ()) if "initial_lr" in group]
