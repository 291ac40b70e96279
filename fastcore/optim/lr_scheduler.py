"""Learning-rate schedulers that can run inside the step of a fastcore optimizer.

By default each behaves as its original, on any optimizer. With ``fused=True``, every ``optimizer.step()`` advances the
schedule, so its lengths count optimizer steps and not epochs, and ``scheduler.step()`` does nothing.
``get_last_lr()`` and each group's ``"lr"`` still give the current rate.
"""

from __future__ import annotations

import math
from typing import Any

from torch.optim import Optimizer
from torch.optim.lr_scheduler import CosineAnnealingLR as _CosineAnnealingLR
from torch.optim.lr_scheduler import CosineAnnealingWarmRestarts as _CosineAnnealingWarmRestarts
from torch.optim.lr_scheduler import LambdaLR as _LambdaLR

from fastcore._compat.optimizers import LAST_LR_ATTRIBUTE as _LAST_LR
from fastcore._ops.step.curve import Curve as _Curve
from fastcore._ops.step.schedule import Schedule as _Schedule
from fastcore.optim._fusable import FusableScheduler as _FusableScheduler
from fastcore.optim._fusable import ScheduleAttribute as _ScheduleAttribute

__all__ = ["CosineAnnealingLR", "CosineAnnealingWarmRestarts", "CosineLR", "WarmupCosineSchedule"]


class CosineAnnealingLR(_FusableScheduler, _CosineAnnealingLR):
    """torch's ``CosineAnnealingLR``: half a cosine from each group's rate down to ``eta_min``.

    Args:
        optimizer: any optimizer, or with ``fused=True`` one of fastcore's.
        T_max: the number of steps from the initial rate to ``eta_min``.
        eta_min: the lowest rate.
        last_epoch: the index of the last step taken, to resume from. -1 starts afresh.
        fused: advance the schedule in ``optimizer.step()``, and not in ``scheduler.step()``.

    Example:
        >>> import torch
        >>> from fastcore.optim import SGD
        >>> from fastcore.optim.lr_scheduler import CosineAnnealingLR
        >>> optimizer = SGD(torch.nn.Linear(8, 1).parameters(), lr=0.1)
        >>> scheduler = CosineAnnealingLR(optimizer, T_max=2, fused=True)
        >>> optimizer.step()
        >>> round(scheduler.get_last_lr()[0], 4)
        0.05
    """

    _curve_kind = "cosine"
    T_max: Any = _ScheduleAttribute("period")
    eta_min: Any = _ScheduleAttribute("floor")

    def __init__(
        self, optimizer: Optimizer, T_max: int, eta_min: float = 0.0, last_epoch: int = -1, *, fused: bool = False
    ) -> None:
        if fused:
            self._fuse(optimizer, last_epoch, T_max=T_max, eta_min=eta_min)
        else:
            super().__init__(optimizer, T_max, eta_min, last_epoch)

    def _load_fused(self, state: dict[str, Any], **extra_settings: Any) -> None:
        super()._load_fused(state)
        # torch's computes each rate from the one before, so a saved run need not be on the curve of its base rates.
        rates = [float(rate) for rate in state.get(_LAST_LR, ())]
        if self._schedule and len(rates) == len(self.base_lrs):
            self._schedule.rescale_to(rates)


class CosineAnnealingWarmRestarts(_FusableScheduler, _CosineAnnealingWarmRestarts):
    """torch's ``CosineAnnealingWarmRestarts``: cycles of half a cosine, each starting again from the initial rate.

    Args:
        optimizer: any optimizer, or with ``fused=True`` one of fastcore's.
        T_0: the number of steps in the first cycle.
        T_mult: the factor by which each cycle is longer than the one before.
        eta_min: the rate that each cycle falls towards.
        last_epoch: the index of the last step taken, to resume from. -1 starts afresh.
        fused: advance the schedule in ``optimizer.step()``, and not in ``scheduler.step()``.

    Example:
        >>> import torch
        >>> from fastcore.optim import SGD
        >>> from fastcore.optim.lr_scheduler import CosineAnnealingWarmRestarts
        >>> optimizer = SGD(torch.nn.Linear(8, 1).parameters(), lr=0.1)
        >>> scheduler = CosineAnnealingWarmRestarts(optimizer, T_0=2, fused=True)
        >>> for _ in range(2):
        ...     optimizer.step()
        ...     print(round(scheduler.get_last_lr()[0], 4))
        0.05
        0.1
    """

    _curve_kind = "restarts"
    T_0: Any = _ScheduleAttribute("period")
    T_mult: Any = _ScheduleAttribute("growth")
    eta_min: Any = _ScheduleAttribute("floor")

    def __init__(
        self,
        optimizer: Optimizer,
        T_0: int,
        T_mult: int = 1,
        eta_min: float = 0.0,
        last_epoch: int = -1,
        *,
        fused: bool = False,
    ) -> None:
        if fused:
            for name, value in (("T_0", T_0), ("T_mult", T_mult)):
                if not isinstance(value, int) or value < 1:
                    raise ValueError(f"{name} must be a positive integer; got {value!r}")
            self._fuse(optimizer, last_epoch, T_0=T_0, T_mult=T_mult, eta_min=eta_min)
            return
        super().__init__(optimizer, T_0, T_mult, eta_min, last_epoch)
        if T_mult > 1 and last_epoch >= T_0:
            # torch places `last_epoch` as if all earlier cycles had T_0 steps. This repeats the step in the right one.
            steps, period = _Curve(T_0, T_mult).cycle(self.last_epoch)
            self.T_cur, self.T_i, self.last_epoch = int(steps) - 1, int(period), last_epoch
            _CosineAnnealingWarmRestarts.step(self)

    def __getattr__(self, name: str) -> Any:
        # While fused, the place in the cycle is computed from the position.
        if name in ("T_cur", "T_i") and (schedule := self._schedule):
            value = schedule.curve.cycle(schedule.position)[name == "T_i"]
            return int(value) if value.is_integer() else value
        return super().__getattr__(name)

    def _fused_attributes(self, schedule: _Schedule) -> dict[str, Any]:
        return super()._fused_attributes(schedule) | {"T_cur": self.T_cur, "T_i": self.T_i}

    def _load_fused(self, state: dict[str, Any], **extra_settings: Any) -> None:
        # The saved cycle need not be the one that counting from step 0 reaches, as after step(epoch).
        if {"T_i", "T_cur", "last_epoch"} <= state.keys():
            extra_settings = {"first": state["T_i"], "origin": state["last_epoch"] - state["T_cur"]}
        super()._load_fused(state, **extra_settings)


class _MethodLambdaLR(_FusableScheduler, _LambdaLR):
    """A ``LambdaLR`` whose function is the method ``lr_lambda``. Unlike one with a lambda, it can be pickled."""

    _rate_methods = ("get_lr", "lr_lambda")

    def lr_lambda(self, step: int) -> float:
        raise NotImplementedError

    def _initialize(self, optimizer: Optimizer, last_epoch: int, fused: bool, **attributes: Any) -> None:
        if fused:
            self._fuse(optimizer, last_epoch, **attributes)
            self.lr_lambdas = [self.lr_lambda] * len(optimizer.param_groups)
        else:
            vars(self).update(attributes)
            _FusableScheduler.__init__(self, optimizer, self.lr_lambda, last_epoch)

    def _synced_schedule(self) -> _Schedule | None:
        if schedule := super()._synced_schedule():  # it may have gained or lost groups
            self.lr_lambdas = [self.lr_lambda] * len(schedule.bases)
        return schedule

    def _become_ordinary(self, schedule: _Schedule) -> None:
        self.lr_lambdas = [self.lr_lambda] * len(schedule.bases)
        super()._become_ordinary(schedule)


class WarmupCosineSchedule(_MethodLambdaLR):
    """MONAI's ``WarmupCosineSchedule``: a linear warm-up to each group's rate, and then a cosine.

    Args:
        optimizer: any optimizer, or with ``fused=True`` one of fastcore's.
        warmup_steps: the number of steps in the warm-up.
        t_total: the total number of steps, the warm-up included.
        end_lr: after the warm-up, the rate never falls below this.
        cycles: the number of full cosine periods between the warm-up's end and ``t_total``.
        last_epoch: the index of the last step taken, to resume from. -1 starts afresh.
        warmup_multiplier: the first step's rate, as a fraction of the group's rate.
        fused: advance the schedule in ``optimizer.step()``, and not in ``scheduler.step()``.

    Example:
        >>> import torch
        >>> from fastcore.optim import SGD
        >>> from fastcore.optim.lr_scheduler import WarmupCosineSchedule
        >>> optimizer = SGD(torch.nn.Linear(8, 1).parameters(), lr=0.1)
        >>> scheduler = WarmupCosineSchedule(optimizer, warmup_steps=4, t_total=100, fused=True)
        >>> optimizer.step()
        >>> scheduler.get_last_lr()
        [0.025]
    """

    _curve_kind = "warmup_cosine"
    warmup_steps: Any = _ScheduleAttribute("warmup")
    t_total: Any = _ScheduleAttribute("total")
    end_lr: Any = _ScheduleAttribute("floor")
    cycles: Any = _ScheduleAttribute("cycles")
    warmup_multiplier: Any = _ScheduleAttribute("start")

    def __init__(
        self,
        optimizer: Optimizer,
        warmup_steps: int,
        t_total: int,
        end_lr: float = 0.0,
        cycles: float = 0.5,
        last_epoch: int = -1,
        warmup_multiplier: float = 0,
        *,
        fused: bool = False,
    ) -> None:
        if not 0 <= warmup_multiplier <= 1:
            raise ValueError(f"warmup_multiplier must be in 0..1 range; got {warmup_multiplier}")
        self._initialize(
            optimizer,
            last_epoch,
            fused,
            warmup_steps=min(max(warmup_steps, 0), t_total),
            t_total=t_total,
            end_lr=end_lr,
            cycles=cycles,
            warmup_multiplier=warmup_multiplier,
        )

    def lr_lambda(self, step: int) -> float:
        """The schedule's formula, before ``end_lr`` applies.

        Args:
            step: the number of steps taken.

        Returns:
            The rate as a fraction of the base rate.
        """
        warmup, start = self.warmup_steps, self.warmup_multiplier
        if step < warmup:
            return start + (1 - start) * (step / max(1, warmup))
        return (1 + math.cos(2 * math.pi * self.cycles * ((step - warmup) / max(1, self.t_total - warmup)))) / 2

    def get_lr(self) -> list[Any]:
        """Compute the rates at ``last_epoch``.

        Returns:
            A rate for each parameter group.
        """
        if self._is_fused():
            return self.get_last_lr()
        lowest = -math.inf if self.last_epoch < self.warmup_steps else self.end_lr
        pairs = zip(self.base_lrs, self.lr_lambdas, strict=True)
        return [max(lowest, base * factor(self.last_epoch)) for base, factor in pairs]


class CosineLR(_MethodLambdaLR):
    """The cosine schedule of YOLO scripts: half a cosine from each group's rate to ``lrf`` times that rate.

    Args:
        optimizer: any optimizer, or with ``fused=True`` one of fastcore's.
        epochs: the number of calls of ``step()`` that it takes, or with ``fused=True`` of ``optimizer.step()``.
        lrf: the final rate, as a fraction of the initial one.
        last_epoch: the index of the last step taken, to resume from. -1 starts afresh.
        verbose: print the new rates at each call of ``step()``, unless it is fused.
        fused: advance the schedule in ``optimizer.step()``, and not in ``scheduler.step()``.

    Example:
        >>> import torch
        >>> from fastcore.optim import SGD
        >>> from fastcore.optim.lr_scheduler import CosineLR
        >>> optimizer = SGD(torch.nn.Linear(8, 1).parameters(), lr=0.1)
        >>> scheduler = CosineLR(optimizer, epochs=2, lrf=0.2)
        >>> for _ in range(2):
        ...     optimizer.step()
        ...     scheduler.step()
        >>> round(scheduler.get_last_lr()[0], 4)
        0.02
    """

    _curve_kind = "cosine_ratio"
    epochs: Any = _ScheduleAttribute("period")
    lrf: Any = _ScheduleAttribute("ratio")

    def __init__(
        self,
        optimizer: Optimizer,
        epochs: int,
        lrf: float,
        last_epoch: int = -1,
        verbose: bool = False,
        *,
        fused: bool = False,
    ) -> None:
        if not epochs > 0:
            raise ValueError(f"epochs must be positive; got {epochs}")
        self.verbose = verbose
        self._initialize(optimizer, last_epoch, fused, epochs=epochs, lrf=lrf)

    def lr_lambda(self, step: int) -> float:
        """The schedule's formula.

        Args:
            step: the number of steps taken.

        Returns:
            The rate as a fraction of the base rate.
        """
        return self.lrf + (1 - self.lrf) * (1 + math.cos(math.pi * step / self.epochs)) / 2

    def step(self, epoch: int | None = None) -> None:
        """Advance the schedule. While it is fused this does nothing, since ``optimizer.step()`` advances it.

        Args:
            epoch: the position to move to, as in torch. By default, the next one.
        """
        super().step(epoch)
        if self.verbose and not self._schedule:
            rates = ", ".join(f"{float(rate):.4e}" for rate in self.get_last_lr())
            print(f"epoch {self.last_epoch}: learning rate {rates}")

    def _load_fused(self, state: dict[str, Any], **extra_settings: Any) -> None:
        # A plain LambdaLR with this formula keeps these two in a closure, so its state lacks them.
        known = {"epochs": self.epochs, "lrf": self.lrf} if "lr_lambdas" in state else {}
        super()._load_fused(known | state)
