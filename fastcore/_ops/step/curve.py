"""The formula that every fused learning-rate schedule evaluates, and how stored settings map to it."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

# Settings of a "restarts" curve that come from a loaded state, and not from the scheduler's arguments.
LOADED_CYCLE_KEYS = ("first", "origin")


class Curve(NamedTuple):
    """A linear warm-up, then a cosine. csrc/schedule.h and kernels/_step.py read the fields in this order."""

    period: float  # steps from the cosine's maximum to its minimum
    growth: float = 0.0  # if not 0, the cosine restarts at its minimum, with the period multiplied by this
    origin: float = 0.0  # the step of the first maximum
    floor: float = 0.0  # the minimum is floor + ratio * base rate
    ratio: float = 0.0
    least: float = -1e300  # after the warm-up, rates are clamped to at least this
    warmup: float = 0.0  # the number of warm-up steps
    start: float = 0.0  # the warm-up's first rate, as a fraction of the base rate

    def cycle(self, position: int) -> tuple[float, float]:
        """The steps since the last restart, and the current period: torch's `T_cur` and `T_i`."""
        steps, period = position - self.origin, self.period
        if self.growth == 1:
            steps %= period
        while self.growth > 1 and steps >= period:
            steps, period = steps - period, period * self.growth
        return steps, period

    def cosine_factor(self, position: int) -> float:
        """1 at the cosine's maximum, and 0 at its minimum."""
        steps, period = self.cycle(position)
        return (1 + math.cos(math.pi * steps / period)) / 2

    def rate(self, base: float, position: int) -> float:
        """The learning rate after `position` steps, for a group whose base rate is `base`."""
        if self.warmup > 0 and position < self.warmup:
            return base * (self.start + (1 - self.start) * position / max(1, self.warmup))
        minimum = self.floor + self.ratio * base
        return max(self.least, minimum + (base - minimum) * self.cosine_factor(position))


def curve_from_settings(settings: dict[str, Any]) -> Curve:
    """`settings` is a stored format. docs/formats.md lists its kinds and their keys."""
    kind = settings["kind"]
    if kind == "cosine":
        curve = Curve(settings["period"], floor=settings["floor"])
    elif kind == "cosine_ratio":
        curve = Curve(settings["period"], ratio=settings["ratio"])
    elif kind == "restarts":
        if not settings["growth"] >= 1:
            raise ValueError(f"a restart's period cannot shrink; got a factor of {settings['growth']}")
        period = settings.get("first", settings["period"])
        curve = Curve(period, settings["growth"], settings.get("origin", 0), settings["floor"])
    else:
        warmup, half_cycles = settings["warmup"], 2 * abs(settings["cycles"])
        period = max(1, settings["total"] - warmup) / half_cycles if half_cycles else math.inf
        curve = Curve(period, origin=warmup, least=settings["floor"], warmup=warmup, start=settings["start"])
    if not curve.period > 0:
        raise ValueError(f"a fused schedule needs a positive number of steps; got {curve.period}")
    return Curve(*map(float, curve))
