"""The declaration of a replacement, and what it may tell the patch."""

from __future__ import annotations

import functools
import inspect
import pkgutil
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext, suppress
from types import FunctionType, SimpleNamespace
from typing import Any, Literal

from fastcore._targets.difference import Difference
from fastcore._targets.upstream import Upstream

TARGETS: list[Target] = []  # all that have been declared


class Unsupported(Exception):
    """Raised, with the reason, before anything has changed. The stock code then runs."""


class UnsupportedThroughout(Unsupported):
    """The stock code then also runs for everything that the call calls."""


class Reporter:
    """A target's line to the patch, for one name in the report. This base class serves drop-ins, and keeps nothing."""

    is_patch = False
    calls = 0  # that ran fastcore's code under this name

    def note(self, text: str) -> None:
        """Add a line under this name, such as which part of the call was left to the stock code."""

    def warn(self, text: str) -> None:
        """Report a likely mistake in the program."""

    def is_enabled(self, part: str) -> bool:
        """False for a part that the user has switched off, and for all of them while a check runs the stock code."""
        return True

    def takes_check(self) -> bool:
        """Whether a check is due under this name. It then counts as begun."""
        return False

    def checking(self) -> AbstractContextManager[Callable[[Difference], None]]:
        """A block in which nothing is replaced, and which records a difference. An error in it goes to the report."""
        raise NotImplementedError

    def timed(self, side: Literal["ours", "stock"], function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Call the function, for a check's speed-up. Both sides must do the same work before `checking` records."""
        return function(*args, **kwargs)

    def at_uninstall(self, undo: Callable[[], Any]) -> None:
        """Have the patch call this when it is uninstalled."""

    # The rest is for a target with its own `intercept`.

    def replace(self, /, *args: Any, **kwargs: Any) -> Any:
        """Take a call the usual way: name it, run it or fall back, and count, time and check it."""
        raise NotImplementedError

    def named(self, name: str) -> Reporter:
        return self

    def count(self, fallback_reason: str | None = None) -> None:
        """Count a call that ran fastcore's code or, with a reason, the stock code. `run` may count one as stock."""

    def count_of(self, part: str) -> int:
        """How many calls have been counted in this part, under any name."""
        return 0

    def leave_alone(self, part: str, kind: type) -> None:
        """List a class that the program uses, and for which there is no target."""

    def switch_to(self, activity: Any) -> Any:
        """Count the time from now on towards `activity`. Returns the one to switch back to."""
        return None

    def running_stock(self) -> AbstractContextManager[None]:
        """A block in which nothing is replaced on this thread."""
        return nullcontext()

    def flags(self) -> list[str]:
        """The patch's options, as `python -m fastcore run` takes them."""
        return []


DROP_IN = Reporter()


class Target:
    """One function of another library, and fastcore's code for it. Making one declares it.

    The methods get a call's arguments, with the stock object first for a method. The patch sends the stock function's
    calls to `intercept`, and a drop-in class calls the target itself. Either runs the stock code unless all the
    upstream code is known.

    Args:
        path: Where the function is defined, such as "monai.losses.dice:DiceLoss.forward".
        relies_on: More upstream code that the replacement stands for, if the function does not reach it.
    """

    part: str | None  # of `patch.PARTS`. Without one, the target is always on
    is_repeatable = True  # whether an error in `run` has changed nothing, so that the patch can run the stock code

    def __init__(self, path: str, *relies_on: Any) -> None:
        module, _, name = path.partition(":")
        self.path, self.module = path, module
        self.library, self.title = module.partition(".")[0], name.partition(".")[0]
        self.upstream = self.declare(path, *relies_on)
        TARGETS.append(self)
        if module in sys.modules:
            with suppress(LookupError):
                self.original  # noqa: B018  # now, since the program may rebind the name to fastcore's drop-in

    def declare(self, *roots: Any) -> Upstream:
        return Upstream(*roots)

    @functools.cached_property
    def function(self) -> Any:
        """The library's function, from under any decorators."""
        try:
            function = inspect.unwrap(pkgutil.resolve_name(self.path), stop=lambda each: hasattr(each, "original"))
        except (ImportError, AttributeError):
            raise LookupError(f"{self.path} does not exist") from None
        if not isinstance(function, FunctionType) or function.__module__.startswith("fastcore."):
            raise LookupError(f"the program has replaced {self.path}")
        return function

    @functools.cached_property
    def original(self) -> Callable[..., Any]:
        """The stock code, whether or not the patch is installed."""
        return getattr(self.function, "original", None) or copied_function(self.function)

    def name(self, /, *args: Any, **kwargs: Any) -> str | None:
        """The call's name in the report, or None for a call that is none of our business."""
        return self.title

    def run(self, reporter: Reporter, /, *args: Any, **kwargs: Any) -> Any:
        """fastcore's result. Raises `Unsupported`, with the reason, for a call that it cannot replace."""
        raise NotImplementedError

    def run_checked(self, reporter: Reporter, /, *args: Any, **kwargs: Any) -> Any:
        """`run`, with its result compared to the stock code's."""
        from fastcore._targets.compare import compare, copied_for_check, copies  # it imports torch

        spare = copied_for_check(lambda: copies((args, kwargs)))
        result = reporter.timed("ours", self.run, reporter, *args, **kwargs)
        with reporter.checking() as record:
            spare_args, spare_kwargs = spare.result()
            record(compare(result, reporter.timed("stock", self.original, *spare_args, **spare_kwargs)))
        return result

    def stock(self, /, *args: Any, **kwargs: Any) -> Any:
        """The stock code's result, for a call that is not replaced."""
        return self.original(*args, **kwargs)

    def hook(self, call: Callable[..., Any]) -> Any:
        """The object whose `call` the patched function calls. A target can keep it, to step aside for a while."""
        return SimpleNamespace(call=call)

    def start(self, reporter: Reporter) -> None:
        """Called when the patch binds the target."""

    def intercept(self, reporter: Reporter, /, *args: Any, **kwargs: Any) -> Any:
        """Takes each call under the patch, but for those that torch.compile sees."""
        return reporter.replace(*args, **kwargs)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """For a drop-in: fastcore's result if it has one, and otherwise the stock code's."""
        if not self.upstream.reason:
            try:
                return self.run(DROP_IN, *args, **kwargs)
            except Unsupported:
                pass
        return self.stock(*args, **kwargs)


class Observer(Target):
    """A target whose `intercept` calls the stock code, whatever that is. So it relies on no upstream code."""

    part: str | None = None

    def declare(self, *roots: Any) -> Upstream:
        return Upstream()


class Setting(Observer):
    """A target that has no function, and only a `start`. Its path is "library:title"."""


def copied_function(function: Any, **other_globals: Any) -> FunctionType:
    """With `other_globals`, the copy sees those in place of its module's, and the rest as they are now."""
    names = function.__globals__ | other_globals if other_globals else function.__globals__
    copy = FunctionType(function.__code__, names, None, function.__defaults__, function.__closure__)
    for name in ("__kwdefaults__", "__module__", "__name__", "__qualname__", "__doc__", "__annotations__"):
        setattr(copy, name, getattr(function, name))
    return copy


def summary(error: BaseException) -> str:
    first_line = str(error).partition("\n")[0]
    return f"{type(error).__name__}: {first_line[:160]}"
