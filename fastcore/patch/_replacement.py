"""Binds a target, and takes its calls: runs fastcore's code or falls back, and counts, times and checks."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

from fastcore._compat.saved_tensors import ends_recomputation
from fastcore._compat.tracing import is_compiler_active, is_recording, is_transforming, never_compile
from fastcore._ops.errors import BackendError
from fastcore._targets.difference import Difference
from fastcore._targets.target import Reporter, Setting, Target, Unsupported, UnsupportedThroughout, summary
from fastcore.patch._log import Entry
from fastcore.patch._redirect import redirect
from fastcore.patch._session import Session


def bind(session: Session, target: Target) -> None:
    """Send the stock function's calls to the target, until the session ends."""
    if isinstance(target, Setting):
        return target.start(PatchReporter(session, target, target.title))
    reporter, original, upstream = PatchReporter(session, target, target.title), target.original, target.upstream

    def call(*args: Any, **kwargs: Any) -> Any:
        if is_compiler_active():
            return original(*args, **kwargs)
        if upstream.reason:
            reporter.count(upstream.reason)
            return target.stock(*args, **kwargs)
        return target.intercept(reporter, *args, **kwargs)

    session.undo.enter_context(redirect(target.function, original, target.hook(call)))
    # torch.compile should start its graphs where it would without the patch: in the stock function.
    for function in (target.function, call):
        never_compile(function)
    target.start(reporter)


class PatchReporter(Reporter):
    is_patch = True

    def __init__(self, session: Session, target: Target, name: str) -> None:
        self._session, self._target, self._name = session, target, name

    @property
    def _entry(self) -> Entry:
        return self._session.log.entry(self._target.part or "other", self._name)

    @property
    def calls(self) -> int:  # type: ignore[override]
        return self._entry.calls

    def note(self, text: str) -> None:
        self._entry.note(text)

    def warn(self, text: str) -> None:
        self._session.log.warn(text)

    def is_enabled(self, part: str) -> bool:
        return self._session.is_enabled(part) and not self._session.thread.runs_stock

    def takes_check(self) -> bool:
        return bool(self._session.options.checked_calls) and self._session.takes_check(self._entry)

    @contextmanager
    def checking(self) -> Iterator[Callable[[Difference], None]]:
        entry, before = self._entry, self.switch_to("checks")

        def record(difference: Difference) -> None:
            entry.comparisons += 1
            entry.difference.add(difference)

        try:
            with self.running_stock():
                yield record
        except Exception as error:
            entry.note(f"a check could not run: {summary(error)}")
        finally:
            self.switch_to(before)

    def at_uninstall(self, undo: Callable[[], Any]) -> None:
        self._session.undo.callback(undo)

    def replace(self, /, *args: Any, **kwargs: Any) -> Any:
        session, target = self._session, self._target
        name = None if session.thread.runs_stock else target.name(*args, **kwargs)
        if name is None:
            return target.stock(*args, **kwargs)
        reporter, before = self.named(name), session.log.switch_to(target.part)
        try:
            try:
                if is_recording() or is_transforming():
                    raise Unsupported("torch is tracing or transforming the call")
                result = (target.run_checked if reporter.takes_check() else target.run)(reporter, *args, **kwargs)
            except Unsupported as unsupported:
                reason, is_throughout = str(unsupported), isinstance(unsupported, UnsupportedThroughout)
            except Exception as error:
                if not target.is_repeatable or isinstance(error, BackendError) or ends_recomputation(error):
                    raise
                reason, is_throughout = f"fastcore's version raised {summary(error)}", False
            else:
                reporter.count()
                return result
            reporter.count(reason)
            with session.running_stock() if is_throughout else nullcontext():
                return target.stock(*args, **kwargs)
        finally:
            session.log.switch_to(before)

    def named(self, name: str) -> PatchReporter:
        return PatchReporter(self._session, self._target, name)

    def count(self, fallback_reason: str | None = None) -> None:
        self._entry.count(fallback_reason)
        if self._session.is_child:
            self._session.save_for_parent()

    def switch_to(self, activity: str | None) -> str | None:
        return self._session.log.switch_to(activity)

    def running_stock(self) -> AbstractContextManager[None]:
        return self._session.running_stock()

    def flags(self) -> list[str]:
        return self._session.options.flags()
