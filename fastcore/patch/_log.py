"""What has happened under the patch in one process: calls, fallbacks, checks, warnings and times."""

from __future__ import annotations

import threading
import time
from collections import Counter, defaultdict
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

    def count(self, reason: str | None) -> None:
        if reason is None:
            self.calls += 1
            return
        if reason not in self.fallbacks and len(self.fallbacks) >= _MAX_TEXTS:
            reason = "other reasons"
        self.fallbacks[reason] = self.fallbacks.get(reason, 0) + 1

    def note(self, text: str) -> None:
        if text not in self.notes and len(self.notes) < _MAX_TEXTS:
            self.notes.append(text)

    def add(self, other: Entry) -> None:
        self.calls += other.calls
        self.checks += other.checks
        self.comparisons += other.comparisons
        self.fallbacks = dict(Counter(self.fallbacks) + Counter(other.fallbacks))
        self.difference.add(other.difference)
        for text in other.notes:
            self.note(text)


class Log:
    def __init__(self) -> None:
        self.entries: dict[tuple[str, str], Entry] = {}
        self.warnings: list[str] = []
        self.seconds: dict[str, float] = defaultdict(float)  # of the thread that installed the patch, by activity
        self.started = self._switched = time.perf_counter()
        self._activity: str | None = None
        self._thread = threading.get_ident()

    def entry(self, part: str, name: str) -> Entry:
        return self.entries.get((part, name)) or self.entries.setdefault((part, name), Entry(part, name))

    def warn(self, text: str) -> None:
        if text not in self.warnings:
            self.warnings.append(text)

    def switch_to(self, activity: str | None) -> str | None:
        """Count the time from now on towards `activity`. Returns the one to switch back to."""
        if threading.get_ident() != self._thread:
            return None
        now, before = time.perf_counter(), self._activity
        if before:
            self.seconds[before] += now - self._switched
        self._switched, self._activity = now, activity
        return before

    def as_json(self) -> dict[str, Any]:
        return {"entries": [asdict(entry) for entry in list(self.entries.values())], "warnings": list(self.warnings)}

    def add_json(self, other: dict[str, Any]) -> None:
        for fields in other["entries"]:
            entry = Entry(**fields | {"difference": Difference(**fields["difference"])})
            self.entry(entry.part, entry.name).add(entry)
        for text in other["warnings"]:
            self.warn(text)
