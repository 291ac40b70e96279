"""The one formula behind every fused schedule, and the stored descriptions that it is built from."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

LOADED_CYCLE = ("first", "origin")  # keys of a "restarts" description that its scheduler's arguments do not set


class Curve(NamedTuple):
    """A linear warm-up, then a cosine. csrc/schedule.h and kernels/_step.py read the fields in this order."""

    period: float  # steps from the top to the bottom
    growth: float = 0.0  # if not 0, the curve restarts at the bottom, with its period this many times as long
    origin: float = 0.0  # the step of the first top
    floor: float = 0.0  # the bottom is floor + ratio * base
    ratio: float = 0.0
    least: float = -1e300  # after the warm-up, no rate is below it
    warmup: float = 0.0  # steps
    start: float = 0.0  # the warm-up's first rate, over the base

    def cycle(self, position: int) -> tuple[float, float]:
        """The steps since the last top, and the current period."""
        steps, period = position - self.origin, self.period
        if self.growth == 1:
            steps %= period
        while self.growth > 1 and steps >= period:
            steps, period = steps - period, period * self.growth
        return steps, period

    def height(self, position: int) -> float:
        steps, period = self.cycle(position)
        return (1 + math.cos(math.pi * steps / period)) / 2

    def rate(self, base: float, position: int) -> float:
        if self.warmup > 0 and position < self.warmup:
            return base * (self.start + (1 - self.start) * position / max(1, self.warmup))
        low = self.floor + self.ratio * base
        return max(self.least, low + (base - low) * self.height(position))


def curve_of(shape: dict[str, Any]) -> Curve:
    """The curve that a description stands for. docs/optimizers.md lists the kinds, which are a stored format."""
    kind = shape["kind"]
    if kind == "cosine":
        curve = Curve(shape["period"], floor=shape["floor"])
    elif kind == "cosine_ratio":
        curve = Curve(shape["period"], ratio=shape["ratio"])
    elif kind == "restarts":
        if not shape["growth"] >= 1:
            raise ValueError(f"a restart's period cannot shrink; got a factor of {shape['growth']}")
        curve = Curve(shape.get("first", shape["period"]), shape["growth"], shape.get("origin", 0), shape["floor"])
    else:
        warmup, turns = shape["warmup"], 2 * abs(shape["cycles"])
        period = max(1, shape["total"] - warmup) / turns if turns else math.inf
        curve = Curve(period, origin=warmup, least=shape["floor"], warmup=warmup, start=shape["start"])
    if not curve.period > 0:
        raise ValueError(f"a fused schedule needs a positive number of steps; got {curve.period}")
    return Curve(*map(float, curve))
