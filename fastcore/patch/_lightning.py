"""Has Lightning start its other ranks under `python -m fastcore run`. They are new programs, and not our children."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from fastcore._compat.processes import LIGHTNING_COMMANDS, LIGHTNING_LAUNCHERS
from fastcore.patch._redirect import Redirect
from fastcore.patch._session import Session


def launcher_actions(session: Session) -> dict[str, Callable[[], None]]:
    """What to do once each of Lightning's launcher modules is imported."""
    return {name: functools.partial(_patch_launcher, session, name) for name in LIGHTNING_LAUNCHERS}


def _patch_launcher(session: Session, module: str) -> None:
    for name in LIGHTNING_COMMANDS:
        if function := getattr(sys.modules[module], name, None):
            redirect = Redirect(function)
            redirect.start(SimpleNamespace(call=functools.partial(_command, session, redirect.original)))
            session.undo.callback(redirect.stop)


def _command(session: Session, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    result = original(*args, **kwargs)
    python, *program = result[0] if isinstance(result, tuple) else result  # with Hydra, it comes with a folder
    command = [python, "-m", "fastcore", "run", *session.options.flags(), *program]
    return (command, *result[1:]) if isinstance(result, tuple) else command
