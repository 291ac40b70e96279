"""Measures the time that a run spends in each phase."""

from __future__ import annotations

import itertools
import time
from collections import defaultdict
from typing import Any

import torch


class Stopwatch:
    """`lap(phase)` adds the time since the previous lap to that phase. On a GPU it only records an event."""

    def __init__(self, device: torch.device) -> None:
        self.device, self._seconds = device, defaultdict[str, float](float)
        self._laps: list[tuple[str, Any]] = []
        self.lap("")

    def lap(self, phase: str) -> None:
        if self.device.type == "cuda":
            event = torch.cuda.Event(enable_timing=True)
            event.record(torch.cuda.current_stream(self.device))
            self._laps.append((phase, event))
        else:
            self._laps.append((phase, time.perf_counter()))

    @property
    def seconds(self) -> dict[str, float]:
        """Each phase's total, once the GPU has reached the last lap."""
        if on_gpu := self.device.type == "cuda":
            self._laps[-1][1].synchronize()
        for (_, start), (phase, end) in itertools.pairwise(self._laps):
            self._seconds[phase] += start.elapsed_time(end) / 1000 if on_gpu else end - start
        del self._laps[:-1]
        return self._seconds
