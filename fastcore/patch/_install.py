"""`install`, `uninstall` and `report`, and how the patch reaches child processes."""

from __future__ import annotations

import atexit
import functools
import importlib
import multiprocessing.spawn
import os
import pkgutil
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any

from fastcore import _targets
from fastcore._config import choices
from fastcore._targets.target import TARGETS, Target, copied_function, summary
from fastcore.patch._imports import ImportWatcher
from fastcore.patch._options import DEFAULT_CHECKED_CALLS, PARTS, Options
from fastcore.patch._redirect import redirect
from fastcore.patch._report import Report, make_report, rank, text_at_exit
from fastcore.patch._session import Inheritance, Session

_latest: Session | None = None
_is_installed = False


def install(
    *,
    disable: Iterable[str] = (),
    check: bool | int = False,
    quiet: bool = False,
    verbose: bool = False,
    json: str | os.PathLike[str] | None = None,
) -> None:
    """Make torch's and MONAI's own classes and functions run fastcore's code, as ``fastcore run`` does.

    It reaches names that are already imported and objects that already exist, except that a filled cache keeps its
    size. It imports neither library, and lasts into child processes. A second call replaces the first.

    Args:
        disable: the parts to leave alone, from :data:`PARTS`, such as ``["models"]``.
        check: also run the stock code, on copies, for each replacement's first three calls, or for this many. The
            report then has the largest difference, and the speed-up.
        quiet: do not print the report on stderr when the program ends.
        verbose: list every reason in that report, and all that is left.
        json: a file to which the report is written, as JSON, when the program ends. Of several ranks, the first writes.

    Example:
        >>> import torch
        >>> from monai.losses import DiceLoss
        >>> from fastcore import patch
        >>> patch.install()
        >>> loss = DiceLoss(sigmoid=True)(torch.zeros(1, 1, 8, 8), torch.ones(1, 1, 8, 8))
        >>> patch.uninstall()
        >>> patch.report().replaced
        {'DiceLoss': 1}
    """
    disabled = frozenset([disable] if isinstance(disable, str) else disable)
    for part in sorted(disabled - PARTS.keys(), key=str):
        raise ValueError(f"there is no part {part!r} to disable. {choices(part, PARTS)}")
    if not isinstance(check, int) or check < 0:
        raise ValueError(f"check must be True, False or a number of calls; got {check!r}")
    path = None if json is None else Path(json).absolute()  # the program may change its folder
    if path and (path.is_dir() or not path.parent.is_dir()):
        raise ValueError(f"the report's JSON needs a file in a folder that exists; got {str(json)!r}")
    session = Session(Options(disabled, DEFAULT_CHECKED_CALLS if check is True else int(check)))
    _start(session)
    session.timeline.resume()
    at_exit = functools.partial(_end, session, quiet, verbose, path)
    atexit.register(at_exit)
    session.undo.callback(atexit.unregister, at_exit)


def uninstall() -> None:
    """Undo :func:`install`, also for the networks and caches that it has changed. Without one, do nothing."""
    global _is_installed
    if _latest and _is_installed:
        _is_installed = False
        _latest.close()


def report(*, verbose: bool = False) -> Report:
    """Say what has been replaced since the last :func:`install`, in this process and in its workers.

    Args:
        verbose: list every reason in its text, and all that is left. Its attributes always have them.

    Returns:
        The report, which prints as the one at exit does.
    """
    if _latest is None:
        raise RuntimeError("there is nothing to report, since fastcore.patch.install() has not been called")
    return make_report(_latest.whole_log(), _latest.timeline.shares(), _latest.options, verbose)


def _start(session: Session) -> None:
    global _latest, _is_installed
    uninstall()
    _latest, _is_installed = session, True
    # The dict that this returns is the first thing that a spawned child unpickles. It ignores keys it does not know.
    prepare: Any = multiprocessing.spawn.get_preparation_data
    stock = copied_function(prepare)
    hook = SimpleNamespace(call=lambda name: stock(name) | {"fastcore": _for_child(session)})
    session.undo.enter_context(redirect(prepare, stock, hook))
    bound: set[Target] = set()
    folders = [importlib.import_module(each.name) for each in _contents(_targets) if each.ispkg]
    watcher = ImportWatcher(name for folder in folders if _binds_by_module(folder) for name in folder.WAITS_FOR)
    for folder in folders:
        for name in folder.WAITS_FOR:  # every folder's modules import torch
            watcher.after([name, "torch"], functools.partial(_bind_all, session, watcher, folder, bound))
    session.undo.callback(watcher.stop)
    watcher.start()


def _contents(package: ModuleType) -> Iterable[pkgutil.ModuleInfo]:
    return pkgutil.iter_modules(package.__path__, f"{package.__name__}.")


def _binds_by_module(folder: ModuleType) -> bool:
    return getattr(folder, "BINDS_BY_MODULE", False)


def _bind_all(session: Session, watcher: ImportWatcher, folder: ModuleType, bound: set[Target]) -> None:
    """Bind the targets of one library. One that fails, as when a release has moved something, leaves the others on."""
    for module in _contents(folder):
        with _failing_alone(session, module.name.rpartition(".")[2]):
            importlib.import_module(module.name)
    for target in list(TARGETS):
        is_own = type(target).__module__.startswith(folder.__name__)
        if is_own and target not in bound and (target.part is None or session.is_enabled(target.part)):
            bound.add(target)
            awaited = target.module if _binds_by_module(folder) else target.library
            watcher.after([awaited], functools.partial(_bind, session, target))


def _bind(session: Session, target: Target) -> None:
    with _failing_alone(session, target.title):
        from fastcore.patch._replacement import bind  # it imports torch

        bind(session, target)


@contextmanager
def _failing_alone(session: Session, name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        session.log.warn(f"the patch of {name} failed, so stock code runs: {summary(error)}")


def _end(session: Session, quiet: bool, verbose: bool, path: Path | None) -> None:
    if not session.is_child:
        session.timeline.end()
        found = report(verbose=verbose)
        text = "" if quiet else text_at_exit(found)
        try:
            if path and rank() == "0":
                path.write_text(found.to_json(), encoding="utf-8")
        except OSError as error:
            text = f"{text}\nwarning: fastcore could not write its report: {error}".lstrip()
        session.remove_children_folder()
        if text and sys.stderr and not sys.stderr.closed:
            print(text, file=sys.stderr, flush=True)


class _CallWhenUnpickled:
    def __init__(self, function: Callable[..., Any], *args: Any) -> None:
        self._call = function, args

    def __reduce__(self) -> Any:
        return self._call


def _for_child(session: Session) -> tuple[_CallWhenUnpickled, ...]:
    """Installs the patch in a spawned child, before that imports the main module. The child then sets its own path."""
    path = [*sys.path, str(Path(__file__).parents[2])]
    session.before_starting_child()
    return (
        _CallWhenUnpickled(multiprocessing.spawn.prepare, {"sys_path": path}),
        _CallWhenUnpickled(_start_in_child, session.options, session.inheritance()),
    )


def _start_in_child(options: Options, inheritance: Inheritance) -> None:
    session = Session(options)
    session.become_child(inheritance)
    _start(session)


def _if_installed(action: Callable[[Session], Any]) -> Callable[[], Any]:
    return lambda: _latest and _is_installed and action(_latest)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_if_installed(lambda session: session.timeline.pause()))
    os.register_at_fork(
        before=_if_installed(Session.before_starting_child),
        after_in_parent=_if_installed(lambda session: session.timeline.resume()),
        after_in_child=_if_installed(lambda session: session.become_child(session.inheritance())),
    )
