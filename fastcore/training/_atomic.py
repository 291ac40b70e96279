"""Replaces a file whole, or leaves it as it was."""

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
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` when the block ends well, and is on the disk by then."""
    path = Path(os.path.realpath(path))  # a link stays a link
    if path.exists() and not (path.is_file() and os.access(path, os.W_OK)):  # a rename would replace it all the same
        raise PermissionError(errno.EACCES, "This is write-protected, or is not an ordinary file")
    path.parent.mkdir(parents=True, exist_ok=True)
    prefix = f".{zlib.crc32(os.fsencode(path.name)):08x}"  # the name itself may be too long to add to
    _sweep(path.parent, prefix)
    partial = path.with_name(f"{prefix}.{secrets.token_hex(8)}.partial")
    with ExitStack() as ending:
        with partial.open("xb") as file:
            ending.callback(partial.unlink, missing_ok=True)
            with suppress(OSError):  # not every file system has locks
                ending.enter_context(_locked(partial))
            with suppress(OSError):
                shutil.copymode(path, partial)
            yield file
            file.flush()
            os.fsync(file.fileno())
        os.replace(partial, path)
    with suppress(OSError), ExitStack() as ending:  # not every system can sync a folder
        folder = os.open(path.parent, os.O_RDONLY)
        ending.callback(os.close, folder)
        os.fsync(folder)


@contextmanager
def _locked(path: Path) -> Iterator[None]:
    """Raises `OSError` if a live writer holds the file. Windows refuses to delete an open file anyway."""
    with ExitStack() as ending:
        if sys.platform != "win32":
            fcntl.flock(ending.enter_context(path.open("r+b")), fcntl.LOCK_EX | fcntl.LOCK_NB)
        yield


def _sweep(folder: Path, prefix: str) -> None:
    """Deletes what killed writers of the same file left."""
    for partial in folder.glob(f"{prefix}.*.partial"):
        with suppress(OSError):
            if partial.stat().st_size:  # an empty one may be about to be locked
                with _locked(partial):
                    partial.unlink()
