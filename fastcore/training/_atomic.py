"""Atomic file writes: a file is either replaced completely or left as it was."""

from __future__ import annotations

import errno
import os
import secrets
import shutil
import sys
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

if sys.platform != "win32":
    import fcntl


@contextmanager
def atomic_write(path: Path) -> Iterator[BinaryIO]:
    """Open a temporary file. If the block ends without an error, it is synced to disk and renamed to `path`."""
    path = Path(os.path.realpath(path))  # replace a symlink's target, and not the link
    if path.exists() and not (path.is_file() and os.access(path, os.W_OK)):  # a rename ignores its permissions
        raise PermissionError(errno.EACCES, "This is write-protected, or is not an ordinary file")
    path.parent.mkdir(parents=True, exist_ok=True)
    prefix = f".{zlib.crc32(os.fsencode(path.name)):08x}"  # a hash, since the name plus a suffix may be too long
    _delete_abandoned_files(path.parent, prefix)
    partial = path.with_name(f"{prefix}.{secrets.token_hex(8)}.partial")
    with ExitStack() as cleanup:
        with partial.open("xb") as file:
            cleanup.callback(partial.unlink, missing_ok=True)
            with suppress(OSError):  # not every file system has locks
                cleanup.enter_context(_locked(partial))
            with suppress(OSError):
                shutil.copymode(path, partial)
            yield file
            file.flush()
            os.fsync(file.fileno())
        os.replace(partial, path)
    with suppress(OSError), ExitStack() as cleanup:  # not every system can sync a folder
        folder = os.open(path.parent, os.O_RDONLY)
        cleanup.callback(os.close, folder)
        os.fsync(folder)


@contextmanager
def _locked(path: Path) -> Iterator[None]:
    """Lock the file, or raise `OSError` if a running writer has. Windows needs no lock: it deletes no open file."""
    with ExitStack() as cleanup:
        if sys.platform != "win32":
            fcntl.flock(cleanup.enter_context(path.open("r+b")), fcntl.LOCK_EX | fcntl.LOCK_NB)
        yield


def _delete_abandoned_files(folder: Path, prefix: str) -> None:
    """Delete the temporary files that killed writers of the same path left behind."""
    for partial in folder.glob(f"{prefix}.*.partial"):
        with suppress(OSError):
            if partial.stat().st_size:  # an empty one may be about to be locked
                with _locked(partial):
                    partial.unlink()
