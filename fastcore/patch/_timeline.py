"""Where one thread's time goes. A clock splits it among the patch's calls, and samples of its stack split the rest."""

from __future__ import annotations

import gc
import signal
import threading
from collections import defaultdict
from contextlib import suppress
from time import perf_counter
from typing import Any

from fastcore._compat.threads import current_frames, start_unlisted_thread
from fastcore.patch._stacks import Finding, explain

# What a thread is doing: None, a word such as "backward", a part and a name, or those and why stock code runs.
Activity = Any

_SHORTEST_INTERVAL, _LONGEST_INTERVAL = 0.01, 0.1  # seconds between samples, which grow rarer as the program runs
_SAMPLES = 100  # intervals make up the time so far, between those bounds
_OPAQUE = ("models", "backward", "checks")  # their stacks would tell the user nothing
_LOADING = ("loaders", "transforms", "caches")


class ThreadState(threading.local):
    def __init__(self) -> None:
        self.runs_stock = False
        self.activity: Activity = None
        self.since = perf_counter()
        self.seconds: dict[Activity, float] = defaultdict(float)

    def switch_to(self, activity: Activity) -> Activity:
        """Count the time from now on towards `activity`. Returns the one to switch back to."""
        now, before = perf_counter(), self.activity
        self.seconds[before] += now - self.since
        self.since, self.activity = now, activity
        return before


def part_of(activity: Activity) -> str | None:
    return activity[0] if type(activity) is tuple else activity


def is_loading(activity: Activity) -> bool:
    return part_of(activity) in _LOADING


class Timeline:
    """Follows the thread that makes it."""

    def __init__(self, state: ThreadState) -> None:
        self._state, self._thread = vars(state), threading.get_ident()
        self._started, self._ended = perf_counter(), 0.0
        self._samples: dict[tuple[Activity, Finding | None], float] = defaultdict(float)
        self._samplers: list[tuple[Any, Any]] = []  # of each, a lock that stops it, and one that it frees at its end

    def resume(self) -> None:
        """Start a thread that the program cannot notice: `threading` does not list it, and it takes no signal."""
        if self._ended or self._samplers or not hasattr(signal, "pthread_sigmask"):
            return
        locks = threading.Lock(), threading.Lock()
        for lock in locks:
            lock.acquire()
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, ())
        try:
            signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())  # a new thread inherits this
            with suppress(RuntimeError):  # no more threads are allowed, so `other` stays whole
                start_unlisted_thread(self._keep_sampling, locks)
                self._samplers.append(locks)
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    def pause(self) -> None:
        """For a fork, about which Python warns if there is another thread."""
        with suppress(IndexError):
            while True:
                stop, ended = self._samplers.pop()
                stop.release()
                ended.acquire(timeout=1)

    def end(self) -> None:
        self._ended = self._ended or perf_counter()
        self.pause()

    def shares(self) -> list[tuple[Activity, Finding | None, float]]:
        """All the time so far, in seconds. Each activity's is split as its samples are."""
        seconds, samples = self._state["seconds"].copy(), self._samples.copy()
        timed = sum(value for activity, value in seconds.items() if activity)
        seconds[None] = max((self._ended or perf_counter()) - self._started - timed, 0.0)
        sampled: dict[Activity, float] = defaultdict(float)
        for (activity, _), weight in samples.items():
            sampled[activity] += weight
        return [
            *((activity, None, value) for activity, value in seconds.items() if activity not in sampled),
            *((key[0], key[1], seconds[key[0]] * weight / sampled[key[0]]) for key, weight in samples.items()),
        ]

    def _keep_sampling(self, stop: Any, ended: Any) -> None:
        latest, interval = perf_counter(), _SHORTEST_INTERVAL
        try:
            while not stop.acquire(True, interval):
                # A collection would run the program's finalizers on this thread. Before 3.11.9 it could also deadlock.
                if collects := gc.isenabled():
                    gc.disable()
                try:
                    now = perf_counter()
                    self._sample(now - latest)
                    latest, interval = now, max(_SHORTEST_INTERVAL, (now - self._started) / _SAMPLES)
                    interval = min(interval, _LONGEST_INTERVAL)
                finally:
                    if collects:
                        gc.enable()
        finally:
            ended.release()

    def _sample(self, weight: float) -> None:
        activity = self._state["activity"]
        if part_of(activity) not in _OPAQUE:
            finding = explain(current_frames().get(self._thread), is_loading(activity))
            self._samples[activity, finding] += weight
