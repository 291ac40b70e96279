"""One installation of the patch: its options, its log, the logs of its child processes, and how to undo it."""

from __future__ import annotations

import json
import os
import shutil
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from fastcore._atomic import atomic_write
from fastcore._compat.processes import call_when_child_ends
from fastcore._targets.upstream import check_all
from fastcore.patch._log import Entry, Log
from fastcore.patch._options import Options
from fastcore.patch._timeline import ThreadState, Timeline

_SAVE_INTERVAL = 1.0  # seconds. A worker may be killed, so it does not save only when it ends

Inheritance = tuple[Path | None, dict[tuple[str, str], int]]  # the folder for a child's log, and the checks so far


class Session:
    def __init__(self, options: Options) -> None:
        self.options, self.log, self.undo, self.thread = options, Log(), ExitStack(), ThreadState()
        self.timeline = Timeline(self.thread)
        self.is_child = False
        self._children_folder: Path | None = None  # where each child process keeps a copy of its log
        self._earlier_checks: dict[tuple[str, str], int] = {}  # those of the parent, and of its earlier children
        self._file_stem: str | None = None
        self.next_save = 0.0  # when a child next writes its log. A new finding makes it due

    def is_enabled(self, part: str) -> bool:
        return part not in self.options.disabled

    def takes_check(self, entry: Entry) -> bool:
        is_due = entry.checks + self._earlier_checks.get((entry.part, entry.name), 0) < self.options.checked_calls
        entry.checks += is_due
        return is_due

    @contextmanager
    def running_stock(self) -> Iterator[None]:
        """Within the block, nothing is replaced on this thread."""
        before, self.thread.runs_stock = self.thread.runs_stock, True
        try:
            yield
        finally:
            self.thread.runs_stock = before

    def before_starting_child(self) -> None:
        check_all()
        if not self.is_child:
            with suppress(OSError):  # the report then lacks the children
                self._children_folder = self._children_folder or Path(tempfile.mkdtemp(prefix="fastcore-run-"))
            self._take_ended_children()

    def inheritance(self) -> Inheritance:
        checks = Counter(self._earlier_checks) + Counter({key: e.checks for key, e in list(self.log.entries.items())})
        return self._children_folder, dict(checks)

    def become_child(self, inheritance: Inheritance) -> None:
        self._children_folder, self._earlier_checks = inheritance
        self.log.clear()
        self.timeline.end()
        self.is_child, self._file_stem, self.next_save = True, None, 0.0

    def save_for_parent(self) -> None:
        if self._file_stem is None:
            self._file_stem = f"{os.getpid()}-{time.monotonic_ns()}"
            call_when_child_ends(lambda: self._save(has_ended=True))
        self.next_save = time.monotonic() + _SAVE_INTERVAL
        self._save(has_ended=False)

    def whole_log(self) -> Log:
        """A copy of this process's log, with those of its children added."""
        self._take_ended_children()
        log = Log()
        log.add_json(self.log.as_json())
        self._add_running_children(log)
        return log

    def close(self) -> None:
        """Undo every replacement. The log stays."""
        self.timeline.end()
        self.undo.close()
        self.remove_children_folder()

    def remove_children_folder(self) -> None:
        if self._children_folder and not self.is_child:
            self._take_ended_children()
            self._add_running_children(self.log)
            shutil.rmtree(self._children_folder, ignore_errors=True)
            self._children_folder = None

    def _save(self, has_ended: bool) -> None:
        if self._children_folder:
            path = self._children_folder / f"{self._file_stem}.running"
            with suppress(OSError):  # the parent has ended, or the disk is full: neither should stop the training
                with atomic_write(path, durable=False) as draft:
                    draft.write_text(json.dumps(self.log.as_json()), encoding="utf-8")
                if has_ended:
                    path.replace(path.with_suffix(".ended"))

    def _add_running_children(self, log: Log) -> None:
        for path in self._children_files("running"):
            with suppress(OSError):
                log.add_json(json.loads(path.read_bytes()))

    def _take_ended_children(self) -> None:
        for path in self._children_files("ended"):
            with suppress(OSError):  # another thread has taken it
                content = path.read_bytes()
                path.unlink()
                self.log.add_json(json.loads(content))

    def _children_files(self, suffix: str) -> list[Path]:
        folder = None if self.is_child else self._children_folder
        return sorted(folder.glob(f"*.{suffix}")) if folder else []
