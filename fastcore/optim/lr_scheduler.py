"""Learning-rate schedules that can run inside the step of a fastcore optimizer.

Each behaves as its original, on any optimizer, unless it is given ``fused=True``. Then every ``optimizer.step()``
advances it, so its lengths count steps and not epochs. ``scheduler.step()`` does nothing, and ``get_last_lr()`` and
each group's ``"lr"`` stay true.
"""

from __future__ import annotations

import math
from typing import Any

from torch.optim import Optimizer
from torch.optim import lr_scheduler as _torch

from fastcore.optim._fusable import Fusable as _Fusable
from fastcore.optim._fusable import Shared as _Shared

__all__ = ["CosineAnnealingLR", "CosineAnnealingWarmRestarts", "CosineLR", "WarmupCosineSchedule"]


class CosineAnnealingLR(_Fusable, _torch.CosineAnnealingLR):
    """``torch.optim.lr_scheduler.CosineAnnealingLR``, which ``fused=True`` moves into the optimizer's step."""

    _kind = "cosine"
    T_max: Any = _Shared("period")
    eta_min: Any = _Shared("floor")

    def __init__(
        self, optimizer: Optimizer, T_max: int, eta_min: float = 0.0, last_epoch: int = -1, *, fused: bool = False
    ) -> None:
        if fused:
            self._fuse(optimizer, last_epoch, T_max=T_max, eta_min=eta_min)
        else:
            super().__init__(optimizer, T_max, eta_min, last_epoch)


class CosineAnnealingWarmRestarts(_Fusable, _torch.CosineAnnealingWarmRestarts):
    """torch's ``CosineAnnealingWarmRestarts``, which ``fused=True`` moves into the optimizer's step."""

    _kind = "restarts"
    T_0: Any = _Shared("period")
    T_mult: Any = _Shared("growth")
    eta_min: Any = _Shared("floor")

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
        if not fused:
            super().__init__(optimizer, T_0, T_mult, eta_min, last_epoch)
            return
        for name, value in (("T_0", T_0), ("T_mult", T_mult)):
            if not isinstance(value, int) or value < 1:
                raise ValueError(f"{name} must be a positive integer; got {value!r}")
        self._fuse(optimizer, last_epoch, T_0=T_0, T_mult=T_mult, eta_min=eta_min)

    def __getattr__(self, name: str) -> Any:
        # Once fused, the place in the cycle follows from the position.
        if name in ("T_cur", "T_i") and (schedule := self._schedule):
            value = schedule.curve.cycle(schedule.position)[name == "T_i"]
            return int(value) if value.is_integer() else value
        return super().__getattr__(name)

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"T_cur": self.T_cur, "T_i": self.T_i}

    def _load_fused(self, state: dict[str, Any], **more: Any) -> None:
        # The saved cycle need not be the one that counting from step 0 reaches, as after step(epoch).
        if {"T_i", "T_cur", "last_epoch"} <= state.keys():
            more = {"first": state["T_i"], "origin": state["last_epoch"] - state["T_cur"]}
        super()._load_fused(state, **more)


class _Factor(_Fusable, _torch.LambdaLR):
    """A ``LambdaLR`` whose function is the method ``lr_lambda``, so that it can be pickled."""

    _formula = ("get_lr", "lr_lambda")

    def lr_lambda(self, step: int) -> float:
        raise NotImplementedError

    def _start(self, optimizer: Optimizer, last_epoch: int, fused: bool, **attributes: Any) -> None:
        if fused:
            self._fuse(optimizer, last_epoch, **attributes)
            self.lr_lambdas = [self.lr_lambda] * len(optimizer.param_groups)
        else:
            vars(self).update(attributes)
            _torch.LambdaLR.__init__(self, optimizer, self.lr_lambda, last_epoch)

    def state_dict(self) -> dict[str, Any]:
        if self._schedule:  # it has taken in any group that was added
            self.lr_lambdas = [self.lr_lambda] * len(self.base_lrs)
        return super().state_dict()


class WarmupCosineSchedule(_Factor):
    """MONAI's ``WarmupCosineSchedule``, which ``fused=True`` moves into the optimizer's step.

    The rate climbs in a line from ``warmup_multiplier`` times the base over ``warmup_steps``, then follows
    ``cycles`` turns of a cosine until ``t_total``, never going below ``end_lr``.
    """

    _kind = "warmup_cosine"
    warmup_steps: Any = _Shared("warmup")
    t_total: Any = _Shared("total")
    end_lr: Any = _Shared("floor")
    cycles: Any = _Shared("cycles")
    warmup_multiplier: Any = _Shared("start")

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
        self._start(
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
        """The rate at ``step`` over the base, before ``end_lr`` applies."""
        warmup, start = self.warmup_steps, self.warmup_multiplier
        if step < warmup:
            return start + (1 - start) * (step / max(1, warmup))
        return (1 + math.cos(2 * math.pi * self.cycles * ((step - warmup) / max(1, self.t_total - warmup)))) / 2

    def get_lr(self) -> list[Any]:
        if self._schedule:
            return self.get_last_lr()
        least = -math.inf if self.last_epoch < self.warmup_steps else self.end_lr
        pairs = zip(self.base_lrs, self.lr_lambdas, strict=True)
        return [max(least, base * factor(self.last_epoch)) for base, factor in pairs]


class CosineLR(_Factor):
    """Half a cosine from the base rate to ``lrf`` times it, over ``epochs`` calls of ``step()``.

    ``verbose`` prints the new rates at each such call. With ``fused=True``, ``epochs`` counts the optimizer's steps.
    """

    _kind = "cosine_ratio"
    epochs: Any = _Shared("period")
    lrf: Any = _Shared("ratio")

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
        self._start(optimizer, last_epoch, fused, epochs=epochs, lrf=lrf)

    def lr_lambda(self, step: int) -> float:
        """The rate at ``step`` over the base."""
        return self.lrf + (1 - self.lrf) * (1 + math.cos(math.pi * step / self.epochs)) / 2

    def step(self, epoch: int | None = None) -> None:
        super().step(epoch)
        if self.verbose and not self._schedule:
            rates = ", ".join(f"{float(rate):.4e}" for rate in self.get_last_lr())
            print(f"epoch {self.last_epoch}: learning rate {rates}")

    def _load_fused(self, state: dict[str, Any], **more: Any) -> None:
        # The LambdaLR that users had in its place keeps these two in a closure, not in its state.
        known = {"epochs": self.epochs, "lrf": self.lrf} if "lr_lambdas" in state else {}
        super()._load_fused(known | state)
