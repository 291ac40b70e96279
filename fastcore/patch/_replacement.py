"""What every replaced function does when it is called: run fastcore's code or fall back, and count, time and check."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, nullcontext
from typing import Any

from fastcore._compat.torch_patch_points import is_compiler_active, never_compile
from fastcore._compat.tracing import is_recording, is_transforming
from fastcore.backend import BackendError
from fastcore.patch._compare import compare, copies
from fastcore.patch._log import Difference, Entry
from fastcore.patch._redirect import Redirect
from fastcore.patch._session import Session


class Unsupported(Exception):
    """Raised, with the reason, before anything has changed. The stock code then runs."""


class UnsupportedThroughout(Unsupported):
    """The stock code then also runs for everything that the call calls."""


class Replacement:
    """Takes the calls of one stock function. Each method below gets a call's arguments, with `self` for a method."""

    part: str
    # Whether a failed call has changed nothing. The stock code then runs, and succeeds or raises its own error.
    is_repeatable = True

    def __init__(self, session: Session, function: Callable[..., Any]) -> None:
        self.session, self._redirect = session, Redirect(function)
        self.original = self._redirect.original

    def start(self) -> None:
        self._redirect.start(self)
        self.session.undo.callback(self._redirect.stop)
        # torch.compile should start its graphs where it would without the patch: in the stock function.
        calls = [vars(kind)["call"] for kind in type(self).__mro__ if "call" in vars(kind)]
        for function in (self._redirect.function, *calls):
            never_compile(function)

    def name(self, /, *args: Any, **kwargs: Any) -> str | None:
        """The call's name in the report, or None for a call that is none of our business."""
        return self.original.__name__

    def run(self, entry: Entry, /, *args: Any, **kwargs: Any) -> Any:
        """fastcore's result."""
        raise NotImplementedError

    def run_checked(self, entry: Entry, /, *args: Any, **kwargs: Any) -> Any:
        """`run`, with its result compared to the stock code's."""
        spare = copied_for_check(lambda: copies((args, kwargs)))
        result = self.run(entry, *args, **kwargs)
        with checking(self.session, entry) as record:
            spare_args, spare_kwargs = spare.result()
            record(compare(result, self.original(*spare_args, **spare_kwargs)))
        return result

    def call(self, /, *args: Any, **kwargs: Any) -> Any:
        if is_compiler_active():
            return self.original(*args, **kwargs)
        session = self.session
        name = None if session.thread.runs_stock else self.name(*args, **kwargs)
        if name is None:
            return self.original(*args, **kwargs)
        entry, before = session.log.entry(self.part, name), session.log.switch_to(self.part)
        try:
            try:
                if is_recording() or is_transforming():
                    raise Unsupported("torch is tracing or transforming the call")
                result = (self.run_checked if session.is_check_due(entry) else self.run)(entry, *args, **kwargs)
            except Unsupported as unsupported:
                reason, is_throughout = str(unsupported), isinstance(unsupported, UnsupportedThroughout)
            except Exception as error:
                if not self.is_repeatable or isinstance(error, BackendError):
                    raise
                reason, is_throughout = f"fastcore's version raised {summary(error)}", False
            else:
                entry.calls += 1
                return result
            entry.fall_back(reason)
            with session.running_stock() if is_throughout else nullcontext():
                return self.original(*args, **kwargs)
        finally:
            session.log.switch_to(before)
            if session.is_child:
                session.save_for_parent()


@contextmanager
def checking(session: Session, entry: Entry) -> Iterator[Callable[[Difference], None]]:
    """A block that runs stock code and records a difference. An error in it goes to the report, not to the program."""

    def record(difference: Difference) -> None:
        entry.comparisons += 1
        entry.difference.add(difference)

    entry.checks += 1
    before = session.log.switch_to("checks")
    try:
        with session.running_stock():
            yield record
    except Exception as error:
        entry.note(f"a check could not run: {summary(error)}")
    finally:
        session.log.switch_to(before)


def copied_for_check(make_copies: Callable[[], Any]) -> Future[Any]:
    """Makes them now, before the call changes the originals. If that fails, `result()` raises, within `checking`."""
    spare: Future[Any] = Future()
    try:
        spare.set_result(make_copies())
    except Exception as error:
        spare.set_exception(error)
    return spare


def summary(error: BaseException) -> str:
    first_line = str(error).partition("\n")[0]
    return f"{type(error).__name__}: {first_line[:160]}"
