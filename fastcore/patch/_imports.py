"""Runs a function once the program has imported a library.

Importing torch or MONAI ahead of the program would be too early: it may first set `OMP_NUM_THREADS` or `sys.path`.
"""

from __future__ import annotations

import gc
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_MANY_OBJECTS = 100_000


class ImportWatcher:
    """A finder for `sys.meta_path`. It finds nothing itself, and learns when the other finders' modules have run.

    Args:
        packages: No action runs while a module within one of these is half imported.
    """

    def __init__(self, packages: Iterable[str]) -> None:
        # An action imports fastcore's packages, so it must also wait for one of those that is importing the library.
        self._prefixes = tuple(f"{package}." for package in ("fastcore", *packages))
        self._waiting: list[tuple[frozenset[str], Callable[[], None]]] = []
        self._watched: set[str] = set()
        self._importing = 0  # how many watched modules, and modules of fastcore, are half imported
        self._lock = threading.Lock()

    def after(self, modules: Iterable[str], action: Callable[[], None]) -> None:
        """Run the action once all these modules are imported. Call it before `start`, or from another action."""
        self._watched.update(names := frozenset(modules))
        self._waiting.append((names, action))

    def start(self) -> None:
        sys.meta_path.insert(0, self)
        self._run_actions()

    def stop(self) -> None:
        self._waiting.clear()
        if self in sys.meta_path:
            sys.meta_path.remove(self)

    def find_spec(self, name: str, path: Any, target: ModuleType | None = None) -> ModuleSpec | None:
        if not self._waiting or not (name in self._watched or name.startswith(self._prefixes)):
            return None
        finders = (finder for finder in sys.meta_path if finder is not self and hasattr(finder, "find_spec"))
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in finders)), None)
        if spec and hasattr(spec.loader, "exec_module"):
            spec.loader = _WatchedLoader(spec, self)  # type: ignore[assignment]
        return spec

    def execute(self, loader: Any, module: ModuleType) -> None:
        with self._lock:
            self._importing += 1
        # The actions import much too, which would bring on a second full collection soon after.
        with _collecting_once() if module.__name__ in self._watched else nullcontext():
            try:
                loader.exec_module(module)
            finally:
                with self._lock:
                    self._importing -= 1
            self._run_actions()

    def _run_actions(self) -> None:
        while True:
            with self._lock:
                due = (index for index, (names, _) in enumerate(self._waiting) if sys.modules.keys() >= names)
                if self._importing or (index := next(due, None)) is None:
                    return
                _, action = self._waiting.pop(index)
                self._importing += 1
            try:
                action()
            finally:
                with self._lock:
                    self._importing -= 1


@contextmanager
def _collecting_once() -> Iterator[None]:
    """A large library's import makes little garbage, and looking for it again and again takes a third of its time."""
    thresholds = gc.get_threshold()
    if not thresholds[0]:  # within another such import, or the program wants no collections
        yield
        return
    gc.set_threshold(0)
    try:
        yield
    finally:
        if not gc.get_threshold()[0]:
            gc.set_threshold(thresholds[0])
        if gc.isenabled() and gc.get_count()[0] > _MANY_OBJECTS:
            gc.collect()  # which spares them a pass in each younger generation


class _WatchedLoader:
    """Stands in for a module's loader until the module runs, and then puts the real one back."""

    def __init__(self, spec: ModuleSpec, watcher: ImportWatcher) -> None:
        self._spec, self._loader, self._watcher = spec, spec.loader, watcher

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        module.__loader__ = self._spec.loader = self._loader
        self._watcher.execute(self._loader, module)
