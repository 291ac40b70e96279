"""The files that a run writes."""

from __future__ import annotations

import io
import json
import os
import sys
import tempfile
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from fastcore.cli.common.errors import UserError
from fastcore.cli.stored_run.loading import BEST, CHECKPOINT, FORMAT_VERSION, METRICS
from fastcore.training import write_checkpoint

if sys.platform != "win32":
    import fcntl

FIGURE = "training.png"


class Outputs:
    """A run's output folder."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.checkpoint_path = folder, folder / CHECKPOINT
        self._resources = ExitStack()
        self._outdated = [METRICS, FIGURE]  # an earlier run's files, which do not describe the next checkpoint

    def prepare(self, replace: bool, resume: bool = False) -> None:
        """Create and lock the folder. It must be writable and, unless a flag is set, hold no earlier results."""
        folder = self.folder
        try:
            folder.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=folder).close()
        except OSError as error:
            raise UserError(f"cannot write to the folder {folder}: {error.strerror}") from None
        self._lock()
        found = [name for name in (CHECKPOINT, BEST, METRICS, FIGURE) if (folder / name).exists()]
        if found and not (replace or resume):
            ways = "--resume to carry on, or --overwrite" if CHECKPOINT in found else "--overwrite"
            raise UserError(f"{folder} already holds {', '.join(found)}; choose another --out, or pass {ways}")
        if not resume:
            self._outdated.append(BEST)

    def _lock(self) -> None:
        """Keep a second run out. Until its first checkpoint, a run leaves no file that shows the folder is in use."""
        if sys.platform != "win32":
            with suppress(OSError):  # some network file systems have no locks
                descriptor = os.open(self.folder, os.O_RDONLY)
                self._resources.callback(os.close, descriptor)
                try:
                    fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                except BlockingIOError:
                    raise UserError(f"another run is writing to {self.folder}; choose another --out") from None

    def close(self) -> None:
        self._resources.close()

    def checkpoint(self, contents: dict[str, Any]) -> None:
        self._write_tensors(CHECKPOINT, contents)
        while self._outdated:
            (self.folder / self._outdated.pop()).unlink(missing_ok=True)

    def best(self, contents: dict[str, Any]) -> None:
        self._write_tensors(BEST, contents)

    def _write_tensors(self, name: str, contents: dict[str, Any]) -> None:
        try:
            write_checkpoint({"format_version": FORMAT_VERSION, **contents}, self.folder / name)
        except OSError as error:
            raise UserError(f"cannot write {self.folder / name}: {error.strerror}") from None

    def metrics(self, metrics: dict[str, Any]) -> None:
        self._write(METRICS, json.dumps({"format_version": FORMAT_VERSION, **metrics}, indent=2).encode() + b"\n")

    def figure(self, figure: Figure) -> None:
        contents = io.BytesIO()
        figure.savefig(contents, format="png", dpi=120)
        self._write(FIGURE, contents.getvalue())

    def _write(self, name: str, contents: bytes) -> None:
        """Write a file atomically."""
        partial = self.folder / f".{name}.{os.getpid()}.partial"
        try:
            with partial.open("wb") as file:
                file.write(contents)
                file.flush()
                os.fsync(file.fileno())
            partial.replace(self.folder / name)
        except OSError as error:
            raise UserError(f"cannot write {self.folder / name}: {error.strerror}") from None
        finally:
            partial.unlink(missing_ok=True)
