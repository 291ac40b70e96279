"""What lets a torch scheduler move into the optimizer's step, and keep its attributes and its state's format."""

from __future__ import annotations

from typing import Any

import torch
from torch.optim.lr_scheduler import LRScheduler

from fastcore._backends.curve import LOADED_CYCLE
from fastcore._backends.schedule import Schedule
from fastcore.optim._base import FusedOptimizer


class Shared:
    """An attribute of the scheduler that, once fused, is read from and written to the schedule in the optimizer."""

    def __init__(self, field: str) -> None:
        self.field = field  # "bases", "position", or a key of the schedule's shape

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name

    def __get__(self, scheduler: Any, owner: type) -> Any:
        if scheduler is None:
            return self
        if schedule := scheduler._schedule:
            return schedule.shape[self.field] if self.field in schedule.shape else getattr(schedule, self.field)
        try:
            return scheduler.__dict__[self.name]
        except KeyError:
            raise AttributeError(self.name) from None

    def __set__(self, scheduler: Any, value: Any) -> None:
        if scheduler._schedule:
            scheduler._change({self.name: value})
        else:
            scheduler.__dict__[self.name] = value


class Fusable(LRScheduler):
    """Goes before a torch scheduler among the bases. Until `_fuse` is called, it changes nothing."""

    _kind: str  # of fastcore/_backends/curve.py
    _formula: tuple[str, ...] = ("get_lr",)  # the methods that a fused step would bypass
    _schedule: Schedule | None = None

    base_lrs: Any = Shared("bases")
    last_epoch: Any = Shared("position")

    def __getattr__(self, name: str) -> Any:
        # MONAI's and ignite's handlers log the private attribute.
        if name == "_last_lr" and self._schedule:
            return self.get_last_lr()
        raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")

    @classmethod
    def _shared(cls) -> dict[str, str]:
        return {name: getattr(cls, name).field for name in dir(cls) if isinstance(getattr(cls, name), Shared)}

    def _fuse(self, optimizer: torch.optim.Optimizer, last_epoch: int, **attributes: Any) -> None:
        if not isinstance(optimizer, FusedOptimizer):
            kind = type(optimizer)
            raise TypeError(
                f"fused=True runs the schedule inside the optimizer's step, which {kind.__module__}.{kind.__name__} "
                "cannot do; use fastcore.optim's Adam, AdamW or SGD, or fused=False"
            )
        ours = next(cls for cls in type(self).__mro__ if "_kind" in vars(cls))
        for name in self._formula:
            if getattr(type(self), name) is not getattr(ours, name):
                raise TypeError(
                    f"{type(self).__name__} overrides {name}, which a fused step never calls; use fused=False"
                )
        fresh, groups = last_epoch == -1, optimizer.param_groups
        if not fresh and any("initial_lr" not in group for group in groups):
            raise KeyError(
                f"last_epoch={last_epoch} needs 'initial_lr' in each group; load the optimizer's state first"
            )
        # torch's CosineAnnealingLR alone starts from the current rate, whatever an earlier one left in "initial_lr".
        key = "lr" if fresh and self._kind == "cosine" else "initial_lr"
        fields = self._shared()
        shape = {"kind": self._kind} | {fields[name]: value for name, value in attributes.items()}
        self._schedule = Schedule(shape, [group.get(key, group["lr"]) for group in groups], last_epoch + 1)
        self.optimizer = optimizer
        optimizer._fuse(self._schedule, resume=fresh, new=True)

    def _change(self, attributes: dict[str, Any], **more: Any) -> None:
        schedule: Any = self._schedule
        fields = {field: attributes[name] for name, field in self._shared().items() if name in attributes}
        own = {field: fields.pop(field) for field in ("bases", "position") if field in fields}
        shape = schedule.shape | fields
        if {"period", "growth", "position"} & {*fields, *own}:  # a loaded cycle no longer applies
            shape = {key: value for key, value in shape.items() if key not in LOADED_CYCLE}
        schedule.change(shape=shape | more, **own)

    def unfuse(self) -> None:
        """Take the schedule out of the optimizer's step. From here on `step()` advances it, from the same point."""
        if schedule := self._schedule:
            state = self.state_dict()
            optimizer: Any = self.optimizer
            if optimizer._schedule is schedule:
                schedule.seek(schedule.position)  # the rates become floats again
                optimizer._schedule = None
            del self._schedule
            self.load_state_dict(state)

    def step(self, epoch: Any = None) -> None:
        if not self._schedule:
            super().step(epoch)

    def get_last_lr(self) -> list[Any]:
        if not self._schedule:
            return super().get_last_lr()
        rates = [group["lr"] for group in self.optimizer.param_groups]
        return [rate.clone() if isinstance(rate, torch.Tensor) else rate for rate in rates]

    def get_lr(self) -> list[Any]:
        return self.get_last_lr() if self._schedule else super().get_lr()

    def state_dict(self) -> dict[str, Any]:
        """The state in the original scheduler's format, fused or not."""
        state = super().state_dict()
        if schedule := state.pop("_schedule", None):
            state |= {name: getattr(self, name) for name in self._shared()}
            state.update(base_lrs=list(schedule.bases), _step_count=state["last_epoch"] + 1, _last_lr=schedule.rates())
        return state

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if self._schedule:
            self._load_fused(state_dict)
        else:
            super().load_state_dict(state_dict)

    def _load_fused(self, state: dict[str, Any], **more: Any) -> None:
        if missing := [name for name in self._shared() if name not in state]:
            raise ValueError(f"this is not the state of a {type(self).__name__}: it lacks {', '.join(missing)}")
        self._change(state, **more)
