"""What has happened under the patch in one process: calls, fallbacks, checks and warnings."""

from __future__ import annotations

import operator
from collections import Counter
from dataclasses import asdict, dataclass, field
from typing import Any

from fastcore._targets.difference import Difference

_MAX_TEXTS = 50  # for each entry. A reason may quote a value, and so be new in each call


@dataclass
class Entry:
    """One replaced class or function, or one pipeline of transforms."""

    part: str
    name: str
    calls: int = 0  # that fastcore ran
    fallbacks: dict[str, int] = field(default_factory=dict)  # the calls that ran the stock code, by reason
    notes: list[str] = field(default_factory=list)  # such as the transforms or layers in it that were left alone
    checks: int = 0  # begun
    comparisons: int = 0  # finished
    difference: Difference = field(default_factory=Difference)
    first_seconds: list[float] = field(default_factory=lambda: [0.0, 0.0])  # of ours and of stock, in the first check
    later_seconds: list[float] = field(default_factory=lambda: [0.0, 0.0])
    is_left_alone: bool = False  # whether the program uses it, and no target stands for it

    @property
    def speedup(self) -> float | None:
        """A process's first call is cold on both sides, so it counts only if no other was checked."""
        ours, stock = self.later_seconds if all(self.later_seconds) else self.first_seconds
        return stock / ours if ours else None

    def add_times(self, ours: float, stock: float) -> None:
        seconds = self.later_seconds if any(self.first_seconds) else self.first_seconds
        seconds[:] = seconds[0] + ours, seconds[1] + stock

    def key_for(self, new_reason: str) -> str:
        return new_reason if len(self.fallbacks) < _MAX_TEXTS else "other reasons"

    def note(self, text: str) -> bool:
        """Returns whether it is new."""
        if is_new := text not in self.notes and len(self.notes) < _MAX_TEXTS:
            self.notes.append(text)
        return is_new

    def add(self, other: Entry) -> None:
        self.calls += other.calls
        self.checks += other.checks
        self.comparisons += other.comparisons
        self.fallbacks = dict(Counter(self.fallbacks) + Counter(other.fallbacks))
        self.difference.add(other.difference)
        self.first_seconds = [*map(operator.add, self.first_seconds, other.first_seconds)]
        self.later_seconds = [*map(operator.add, self.later_seconds, other.later_seconds)]
        self.is_left_alone |= other.is_left_alone
        for text in other.notes:
            self.note(text)


class Log:
    def __init__(self) -> None:
        self.entries: dict[tuple[str, str], Entry] = {}
        self.warnings: list[str] = []

    def entry(self, part: str, name: str) -> Entry:
        return self.entries.get((part, name)) or self.entries.setdefault((part, name), Entry(part, name))

    def warn(self, text: str) -> bool:
        """Returns whether it is new."""
        if is_new := text not in self.warnings:
            self.warnings.append(text)
        return is_new

    def clear(self) -> None:
        """In place, since reporters hold their entries."""
        self.warnings.clear()
        for entry in self.entries.values():
            vars(entry).update(vars(Entry(entry.part, entry.name)))

    def as_json(self) -> dict[str, Any]:
        return {"entries": [asdict(entry) for entry in list(self.entries.values())], "warnings": list(self.warnings)}

    def add_json(self, other: dict[str, Any]) -> None:
        for fields in other["entries"]:
            entry = Entry(**fields | {"difference": Difference(**fields["difference"])})
            self.entry(entry.part, entry.name).add(entry)
        for text in other["warnings"]:
            self.warn(text)
