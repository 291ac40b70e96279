"""A learning-rate schedule that an optimizer's step evaluates and advances."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from fastcore._backends.curve import LOADED_CYCLE, curve_of


class Schedule:
    """A curve, each group's base rate, and the position on the curve.

    It keeps each group's "lr" equal to the rate of the coming step. The position is a Python int until a GPU
    backend calls `counter`; from then on it lives on the device, and "lr" is a 0-d view of that memory.
    """

    def __init__(self, shape: dict[str, Any], bases: list[float], position: int) -> None:
        # NumPy's numbers would keep a checkpoint from loading with weights_only.
        self.shape = {key: value.item() if hasattr(value, "item") else value for key, value in shape.items()}
        self.curve, self._position = curve_of(self.shape), int(position)
        self.bases = [float(base) for base in bases]
        self._counter: Tensor | None = None
        self._groups: list[dict[str, Any]] = []
        self._shown: list[Any] = []
        self._version = 0

    def __reduce__(self) -> tuple[Any, ...]:
        # The optimizer that owns the copy binds it to its own groups.
        return Schedule, (self.shape, self.bases, self.position)

    @property
    def position(self) -> int:
        return self._position if self._counter is None else int(self._counter[0])

    def rates(self, position: int | None = None) -> list[float]:
        position = self.position if position is None else position
        return [self.curve.rate(base, position) for base in self.bases]

    def continues(self, shape: dict[str, Any]) -> bool:
        """Whether a stored curve was built with the arguments of this one."""
        return all(shape.get(key) == value for key, value in self.shape.items() if key not in LOADED_CYCLE)

    def gives(self, rates: list[float]) -> bool:
        """Whether its current rates are these, or the first of these."""
        return all(math.isclose(a, b, rel_tol=1e-6) for a, b in zip(rates, self.rates(), strict=False))

    def pass_through(self, rates: list[float]) -> None:
        """Scale the curve so that these are the current rates, as torch's CosineAnnealingLR carries on from them."""
        height, floor = self.curve.height(self.position), self.curve.floor
        if height > 0 and not self.gives(rates):
            self.change(bases=[floor + (rate - floor) / height for rate in rates])

    def bind(self, groups: list[dict[str, Any]]) -> None:
        """Drive these groups. One that is new joins the curve, with its own rate as the base."""
        self.bases = self.bases + [float(group["lr"]) for group in groups[len(self.bases) :]]
        for group, base in zip(groups, self.bases, strict=True):
            group.setdefault("initial_lr", base)
        self._groups = groups
        self.seek(self.position)

    def change(self, **fields: Any) -> None:
        """Replace some of the constructor's arguments. If they are refused, nothing changes."""
        old: dict[str, Any] = {"shape": self.shape, "bases": self.bases, "position": self.position}
        new = Schedule(**old | fields)
        if len(new.bases) != len(self._groups):
            raise ValueError(f"got {len(new.bases)} base rates for an optimizer with {len(self._groups)} groups")
        self.shape, self.curve, self.bases = new.shape, new.curve, new.bases
        self.seek(new.position)

    def seek(self, position: int) -> None:
        self.advanced(position, self.rates(position))

    def advanced(self, position: int, rates: list[float]) -> None:
        """Called after a step on the host, with the rates of the next one."""
        self._position, self._counter = position, None
        self._show(rates)

    def counter(self, device: torch.device) -> Tensor:
        """The position and then each group's rate, in fp64 on `device`, for a kernel to update."""
        if self._counter is None or self._counter.device != device:
            with torch.inference_mode(False):  # an inference tensor has no version
                values = torch.tensor([self.position, *self.rates()], dtype=torch.float64, device="cpu")
                self._counter = values.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else values
                self._version = self._counter._version
                self._show(list(self._counter[1:]))
        return self._counter

    def drives_step(self) -> bool:
        """Whether the coming step is the schedule's. Raises if something else has set a rate that it would ignore."""
        overwritten = self._counter is not None and self._counter._version != self._version
        for index, (group, shown) in enumerate(zip(self._groups, self._shown, strict=True)):
            if overwritten or group["lr"] is not shown:
                # torch.distributed.checkpoint creates the state with a step at rate 0, then puts the rates back.
                if all(group["lr"] == 0 for group in self._groups):
                    return False
                if overwritten or group["lr"] != shown:
                    raise RuntimeError(
                        f"param_groups[{index}]['lr'] was set by hand or by another scheduler, but a fused schedule "
                        "owns it; set scheduler.base_lrs instead, or call scheduler.unfuse() first"
                    )
        return True

    def _show(self, rates: list[Any]) -> None:
        self._shown = rates
        for group, rate in zip(self._groups, rates, strict=True):
            group["lr"] = rate
