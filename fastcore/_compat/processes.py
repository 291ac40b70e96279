"""How Python runs its main module, and starts and ends `multiprocessing` children. This file imports no torch."""

from __future__ import annotations

import multiprocessing.context
import multiprocessing.util
import runpy
import sys
from collections.abc import Callable
from typing import Any


def run_module_as_main(name: str, sets_argv: bool) -> None:
    """What `python -m` calls. Unlike `runpy.run_module`, it leaves the module as `__main__` when it has ended."""
    runpy._run_module_as_main(name, sets_argv)  # type: ignore[attr-defined]


def is_spawning() -> bool:
    """Whether this thread is pickling the arguments of a child process."""
    return multiprocessing.context.get_spawning_popen() is not None


def call_when_child_ends(function: Callable[[], Any]) -> None:
    """Like `atexit.register`, which a forked child skips. Call it once the child's target has started."""
    multiprocessing.util.Finalize(None, function, exitpriority=0)


def prepends_script_folder() -> bool:
    """Whether Python has put the script's folder, or the current one, first in `sys.path`."""
    return not (sys.flags.isolated or getattr(sys.flags, "safe_path", False))
