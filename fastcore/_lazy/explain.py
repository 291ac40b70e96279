"""The report of which transforms are fused."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Step:
    """One transform, and how it runs."""

    name: str
    fused: bool
    reason: str
    depth: int = 0  # within nested Compose, OneOf, SomeOf and RandomOrder
    cached: bool = False  # it runs when a cache fills, and not for each sample

    def __str__(self) -> str:
        how = "fused" if self.fused else f"not fused, as {self.reason}"
        return f"{'  ' * self.depth}{self.name}: {'cached, ' * self.cached}{how}"


class Explanation(list[Step]):
    """Prints as one line for each transform."""

    def __str__(self) -> str:
        return "\n".join(map(str, self))
