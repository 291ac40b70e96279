"""A command's --out folder, and the files in it."""

from __future__ import annotations

import json
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import filelock

from fastcore._atomic import atomic_write
from fastcore.cli.common.errors import UserError

LOCK = ".fastcore.lock"


@contextmanager
def claimed_folder(folder: Path) -> Iterator[None]:
    """Create the folder, check that it can be written, and keep other commands out of it until the block ends."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise UserError(f"cannot write to the folder {folder}: {error.strerror}") from None
    with ExitStack() as held:
        try:
            held.enter_context(filelock.FileLock(folder / LOCK, blocking=False))
        except filelock.Timeout:
            raise UserError(f"another run is writing to {folder}; choose another --out") from None
        except OSError:  # some network file systems have no locks
            pass
        try:
            yield
        finally:
            with suppress(OSError):  # users' scripts read every file of the folder. On Windows, filelock deletes it.
                (folder / LOCK).unlink()


@contextmanager
def writing_whole(path: Path) -> Iterator[Path]:
    """`atomic_write`, with an error for the user."""
    try:
        with atomic_write(path) as partial:
            yield partial
    except OSError as error:
        raise UserError(f"cannot write {path}: {error.strerror or error}") from None


def write_json(path: Path, contents: dict[str, Any]) -> None:
    with writing_whole(path) as partial:
        partial.write_text(json.dumps(contents, indent=2, allow_nan=False) + "\n")
