"""The state of a fused learning-rate schedule, which an optimizer's step evaluates and advances."""

from __future__ import annotations

import math
import operator
from typing import Any

import torch
from torch import Tensor

from fastcore._compat.optimizers import in_place_write_count
from fastcore._ops.step.curve import LOADED_CYCLE_KEYS, curve_from_settings

ParamGroups = list[dict[str, Any]]


class Schedule:
    """A curve, each parameter group's base rate, and the position: the number of steps taken.

    A scheduler and its optimizer share one. It keeps each group's "lr" equal to the rate of the next step. The
    position is a Python int until a GPU backend calls `device_state`. From then on it is on the device, and each "lr"
    is a 0-d view of that memory. csrc/schedule.h uses `curve`, `bases`, `position` and `advanced`.
    """

    is_detached = False  # the optimizer no longer runs it

    def __init__(self, settings: dict[str, Any], bases: list[float], position: int) -> None:
        # NumPy's numbers would keep a checkpoint from loading with weights_only.
        self.settings = {key: value.item() if hasattr(value, "item") else value for key, value in settings.items()}
        self.curve, self._position = curve_from_settings(self.settings), int(position)
        self.bases = [float(base) for base in bases]
        self._device_state: Tensor | None = None
        self._device_write_count = 0
        self._groups: ParamGroups = []
        self._written_rates: list[Any] = []  # the very objects that it last put in the groups

    def __reduce__(self) -> tuple[Any, ...]:
        # The groups are left out: the optimizer that owns the copy binds it to its own.
        state = {"is_detached": True} if self.is_detached else None
        return Schedule, (self.settings, self.bases, self.position), state

    @property
    def position(self) -> int:
        return self._position if self._device_state is None else int(self._device_state[0])

    def rates(self, position: int | None = None) -> list[float]:
        """Each group's rate at `position`, by default the current one."""
        position = self.position if position is None else position
        return [self.curve.rate(base, position) for base in self.bases]

    def has_settings(self, settings: dict[str, Any]) -> bool:
        """Whether stored settings come from a scheduler with the same class and arguments as this one's."""
        return all(settings.get(key) == value for key, value in self.settings.items() if key not in LOADED_CYCLE_KEYS)

    def has_rates(self, rates: list[float]) -> bool:
        """Whether its current rates match `rates`, which may also cover groups that were added later."""
        return all(math.isclose(a, b, rel_tol=1e-6) for a, b in zip(rates, self.rates(), strict=False))

    def rescale_to(self, rates: list[float]) -> None:
        """Choose base rates that make `rates` the current ones, as torch's CosineAnnealingLR continues from them."""
        factor, floor = self.curve.cosine_factor(self.position), self.curve.floor
        if factor > 0 and not self.has_rates(rates):
            self.update(bases=[floor + (rate - floor) / factor for rate in rates])

    def bind(self, groups: ParamGroups) -> None:
        """Start writing the rates to `groups`. One beyond the known ones takes its own rate as its base rate."""
        self.bases = self.bases + [float(group["lr"]) for group in groups[len(self.bases) :]]
        for group, base in zip(groups, self.bases, strict=True):
            group.setdefault("initial_lr", base)
        self._groups = list(groups)
        self.seek(self.position)

    def follow_groups(self, groups: ParamGroups) -> None:
        """Bind to `groups` if the user has replaced, added or removed any. A rate set from outside is left as it is.

        Groups are matched by index, as in torch, or by their parameters if their number has changed.
        """
        if len(groups) == len(self._groups):
            if all(map(operator.is_, groups, self._groups)):
                return
            known: list[int | None] = list(range(len(groups)))
        else:
            owners = {param: index for index, group in enumerate(self._groups) for param in group["params"]}
            indices = {id(group): index for index, group in enumerate(self._groups)}
            by_param = (next((owners[p] for p in group["params"] if p in owners), None) for group in groups)
            known = [indices.get(id(group), index) for group, index in zip(groups, by_param, strict=True)]
        rates = [float(group["lr"]) for group in groups]
        self.bases = [rate if index is None else self.bases[index] for rate, index in zip(rates, known, strict=True)]
        self.bind(groups)
        for group, rate, index, base in zip(groups, rates, known, self.bases, strict=True):
            if index is not None and not _is_same_rate(rate, group["lr"], base):
                group["lr"] = rate

    def is_in_sync(self, groups: ParamGroups) -> bool:
        """Whether `groups` are the bound ones, and nothing has assigned their rates. It never waits for the GPU."""
        if len(groups) != len(self._groups):
            return False
        for group, bound, rate in zip(groups, self._groups, self._written_rates, strict=True):
            if group is not bound or group["lr"] is not rate:
                return False
        return self._device_state is None or in_place_write_count(self._device_state) == self._device_write_count

    def overwritten_groups(self) -> list[int]:
        """The indices of the bound groups whose "lr" is no longer the schedule's."""
        triples = enumerate(zip(self._groups, self.rates(), self.bases, strict=True))
        return [index for index, (group, rate, base) in triples if not _is_same_rate(group["lr"], rate, base)]

    def detach(self) -> None:
        """Stop for good. The groups keep their current rates, as floats."""
        for group in self._groups:
            group["lr"] = float(group["lr"])
        self._position, self._device_state = self.position, None
        self._groups, self._written_rates, self.is_detached = [], [], True

    def update(self, **arguments: Any) -> None:
        """Replace some of the constructor's arguments. If they are invalid, it raises and nothing changes."""
        current: dict[str, Any] = {"settings": self.settings, "bases": self.bases, "position": self.position}
        new = Schedule(**current | arguments)
        if len(new.bases) != len(self._groups):
            raise ValueError(f"got {len(new.bases)} base rates for an optimizer with {len(self._groups)} groups")
        self.settings, self.curve, self.bases = new.settings, new.curve, new.bases
        self.seek(new.position)

    def seek(self, position: int) -> None:
        """Move to `position`, on the host, and write its rates to the groups."""
        self.advanced(position, self.rates(position))

    def advanced(self, position: int, rates: list[float]) -> None:
        """As `seek`, for a caller that has computed the rates itself."""
        self._position, self._device_state = position, None
        self._write_rates(rates)

    def device_state(self, device: torch.device) -> Tensor:
        """The position and then each group's rate, shape (1 + groups,), in fp64 on `device`, for a kernel to update."""
        if self._device_state is None or self._device_state.device != device:
            with torch.inference_mode(False):  # writes to an inference tensor are not counted
                values = torch.tensor([self.position, *self.rates()], dtype=torch.float64, device="cpu")
                state = values.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else values
                self._device_state, self._device_write_count = state, in_place_write_count(state)
                self._write_rates(list(state[1:]))
        return self._device_state

    def _write_rates(self, rates: list[Any]) -> None:
        self._written_rates = rates
        for group, rate in zip(self._groups, rates, strict=True):
            group["lr"] = rate


def _is_same_rate(rate: float | Tensor, expected: float, base: float) -> bool:
    # A kernel's cosine may differ from Python's in the last bit.
    return math.isclose(float(rate), expected, rel_tol=1e-13, abs_tol=1e-14 * abs(base))
