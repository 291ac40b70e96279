"""Atomic file writes: a file is either replaced completely or left as it was."""

from __future__ import annotations

import os
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path


def partial_path(path: Path, writer: str) -> Path:
    """The hidden name under which `path` is written. It has a hash, since the name plus a suffix may be too long."""
    return path.with_name(f".{zlib.crc32(os.fsencode(path.name)):08x}.{writer}.partial")


@contextmanager
def atomic_write(path: Path, durable: bool = True) -> Iterator[Path]:
    """Yield a path for the block to write. If the block ends without an error, that file is renamed to `path`.

    With `durable`, the file and its new name are also synced to disk, so that they survive a power cut.
    """
    partial = partial_path(path, os.urandom(8).hex())
    try:
        yield partial
        if durable:
            with partial.open("rb+") as file:
                os.fsync(file.fileno())
        os.replace(partial, path)
    finally:
        partial.unlink(missing_ok=True)
    if durable:
        with suppress(OSError), ExitStack() as cleanup:  # not every system can sync a folder
            cleanup.callback(os.close, folder := os.open(path.parent, os.O_RDONLY))
            os.fsync(folder)
