"""Binds a target, and takes its calls: runs fastcore's code or falls back, and counts, times and checks.

Every call of a patched function passes through here, however small, so each Python call on the way counts.
"""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from time import monotonic
from typing import Any, Literal

from fastcore._compat.saved_tensors import ends_recomputation
from fastcore._compat.tracing import is_compiler_active, is_recording, is_transforming, never_compile
from fastcore._ops.errors import BackendError
from fastcore._targets.compare import working_seconds
from fastcore._targets.difference import Difference
from fastcore._targets.target import Reporter, Setting, Target, Unsupported, UnsupportedThroughout, summary
from fastcore.patch._log import Entry
from fastcore.patch._redirect import redirect
from fastcore.patch._session import Session
from fastcore.patch._timeline import Activity, ThreadState


def bind(session: Session, target: Target) -> None:
    """Send the stock function's calls to the target, until the session ends."""
    reporter = PatchReporter(session, target, target.title, {})
    if isinstance(target, Setting):
        return target.start(reporter)
    original, upstream = target.original, target.upstream
    is_usual = type(target).intercept is Target.intercept
    intercept = reporter.replace if is_usual else functools.partial(target.intercept, reporter)

    def call(*args: Any, **kwargs: Any) -> Any:
        if is_compiler_active():
            return original(*args, **kwargs)
        if upstream.reason:
            return reporter.stock(upstream.reason, *args, **kwargs)
        return intercept(*args, **kwargs)

    session.undo.enter_context(redirect(target.function, original, target.hook(call)))
    # torch.compile should start its graphs where it would without the patch: in the stock function.
    for function in (target.function, call):
        never_compile(function)
    target.start(reporter)


never_compile(ThreadState.__init__)


class PatchReporter(Reporter):
    """One for each name of a target. They find each other in `siblings`."""

    is_patch = True

    def __init__(self, session: Session, target: Target, name: str, siblings: dict[str, PatchReporter]) -> None:
        self._session, self._thread, self._target, self._siblings = session, session.thread, target, siblings
        self._activity = target.part or "other", name
        self._checks, self._disabled = bool(session.options.checked_calls), session.options.disabled
        self._timed: dict[int, dict[str, float]] = {}  # the sides of the check that each thread is in

    @functools.cached_property
    def _entry(self) -> Entry:
        return self._session.log.entry(*self._activity)

    @functools.cached_property
    def _stock(self) -> Callable[..., Any]:
        return self._target.original if type(self._target).stock is Target.stock else self._target.stock

    @property
    def calls(self) -> int:  # type: ignore[override]
        return self._entry.calls

    def note(self, text: str) -> None:
        if self._entry.note(text):
            self._session.next_save = 0.0

    def warn(self, text: str) -> None:
        if self._session.log.warn(text):
            self._session.next_save = 0.0

    def is_enabled(self, part: str) -> bool:
        return part not in self._disabled and not self._thread.runs_stock

    def takes_check(self) -> bool:
        return self._checks and self._session.takes_check(self._entry)

    @contextmanager
    def checking(self) -> Iterator[Callable[[Difference], None]]:
        entry, before = self._entry, self._thread.switch_to("checks")

        def record(difference: Difference) -> None:
            entry.comparisons += 1
            entry.difference.add(difference)
            if len(sides := self._timed.pop(threading.get_ident(), {})) == 2:
                entry.add_times(sides["ours"], sides["stock"])
            self._session.next_save = 0.0

        try:
            with self.running_stock():
                yield record
        except Exception as error:
            self._timed.pop(threading.get_ident(), None)
            self.note(f"a check could not run: {summary(error)}")
        finally:
            self._thread.switch_to(before)

    def timed(self, side: Literal["ours", "stock"], function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        start = working_seconds()
        result = function(*args, **kwargs)
        sides = self._timed.setdefault(threading.get_ident(), {})
        sides[side] = sides.get(side, 0.0) + working_seconds() - start
        return result

    def at_uninstall(self, undo: Callable[[], Any]) -> None:
        self._session.undo.callback(undo)

    def replace(self, /, *args: Any, **kwargs: Any) -> Any:
        thread, target = self._thread, self._target
        name = None if thread.runs_stock else target.name(*args, **kwargs)
        if name is None:
            return self._stock(*args, **kwargs)
        reporter = self._siblings.get(name) or self.named(name)
        before = thread.switch_to(reporter._activity)
        try:
            try:
                if is_recording() or is_transforming():
                    raise Unsupported("torch is tracing or transforming the call")
                run = target.run_checked if self._checks and reporter.takes_check() else target.run
                result = run(reporter, *args, **kwargs)
            except Unsupported as unsupported:
                reason, is_throughout = str(unsupported), isinstance(unsupported, UnsupportedThroughout)
            except Exception as error:
                if not target.is_repeatable or isinstance(error, BackendError) or ends_recomputation(error):
                    raise
                reason, is_throughout = f"fastcore's version raised {summary(error)}", False
            else:
                if thread.activity is reporter._activity:  # or else `run` has counted the call as stock
                    reporter.count()
                return result
            reporter.count(reason)
            if not is_throughout:
                return self._stock(*args, **kwargs)
            with self.running_stock():
                return self._stock(*args, **kwargs)
        finally:
            thread.switch_to(before)

    def stock(self, reason: str, /, *args: Any, **kwargs: Any) -> Any:
        """Run, count and time the stock code."""
        before = self._thread.switch_to(self._activity)
        try:
            self.count(reason)
            return self._stock(*args, **kwargs)
        finally:
            self._thread.switch_to(before)

    def named(self, name: str) -> PatchReporter:
        siblings = self._siblings
        return siblings.get(name) or siblings.setdefault(
            name, PatchReporter(self._session, self._target, name, siblings)
        )

    def count(self, fallback_reason: str | None = None) -> None:
        entry, session = self._entry, self._session
        if fallback_reason is None:
            entry.calls = count = entry.calls + 1
        else:
            reason = fallback_reason if fallback_reason in entry.fallbacks else entry.key_for(fallback_reason)
            entry.fallbacks[reason] = count = entry.fallbacks.get(reason, 0) + 1
            if self._thread.activity is self._activity:
                self._thread.activity = (*self._activity, reason)
        if session.is_child and (count == 1 or monotonic() >= session.next_save):
            session.save_for_parent()

    def count_of(self, part: str) -> int:
        entries = [entry for entry in list(self._session.log.entries.values()) if entry.part == part]
        return sum(entry.calls + sum(entry.fallbacks.values()) for entry in entries)

    def leave_alone(self, part: str, kind: type) -> None:
        packages = [str(base.__module__).partition(".")[0] for base in kind.__mro__]
        if self.is_enabled(part) and "fastcore" not in packages:
            name = f"{kind.__name__} ({'yours' if packages[0] in ('__main__', '__mp_main__') else packages[0]})"
            self._session.log.entry(part, name).is_left_alone = True

    def switch_to(self, activity: Activity) -> Activity:
        return self._thread.switch_to(self._activity if activity == self._activity[0] else activity)

    def running_stock(self) -> AbstractContextManager[None]:
        return self._session.running_stock()

    def flags(self) -> list[str]:
        return self._session.options.flags()
