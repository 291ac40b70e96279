"""Writes and reads checkpoint files."""

from __future__ import annotations

import errno
import os
import pickle
import re
import shutil
import sys
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

import torch

from fastcore._atomic import atomic_write, partial_path
from fastcore._compat.numpy_pickles import NUMPY_SAFE_GLOBALS
from fastcore._distributed import get_rank
from fastcore.training._storable import StorableConverter

if sys.platform != "win32":
    import fcntl

VERSION_KEY, VERSION = "fastcore_version", 1

PathLike = str | os.PathLike[str]


def write_checkpoint(checkpoint: Mapping[str, Any], path: PathLike) -> None:
    """Write a dict atomically: after an error or a kill, an earlier file at ``path`` is unchanged.

    Plain ``torch.load`` reads the file, without fastcore or a GPU. In a process group only rank 0 writes, and the
    other ranks do not wait for it.

    Args:
        checkpoint: tensors, numbers and strings, in any nesting of containers. NumPy values, enums, paths and tensor
            subclasses are converted to those. Any other object raises ``TypeError``.
        path: the file to write. Its folder is created.
    """
    if not isinstance(checkpoint, Mapping):
        raise TypeError(f"checkpoint must be a dict; got a {type(checkpoint).__name__}")
    if get_rank() != 0:
        return
    contents = StorableConverter(copy=False)(checkpoint, "checkpoint")
    checksums = torch.serialization.get_crc32_options()
    torch.serialization.set_crc32_options(True)
    try:
        with _replacing(Path(os.path.realpath(path))) as file:
            torch.save(contents, file)
    except (OSError, RuntimeError) as error:
        # torch's writer raises a second error as it closes, which hides the first: a full disk or Ctrl-C.
        cause = error if isinstance(error, OSError) else error.__context__
        if isinstance(cause, (KeyboardInterrupt, SystemExit)):
            raise cause from None
        if not isinstance(cause, OSError):
            raise
        reason = f"{cause.strerror or cause}; the checkpoint was not written, and any earlier one is unchanged"
        raise OSError(cause.errno, reason, os.fspath(path)) from None
    finally:
        torch.serialization.set_crc32_options(checksums)


@contextmanager
def _replacing(path: Path) -> Iterator[BinaryIO]:
    """An atomic write that respects the file's permissions, and deletes what killed writers of it left behind."""
    if path.exists() and not (path.is_file() and os.access(path, os.W_OK)):  # a rename ignores its permissions
        raise PermissionError(errno.EACCES, "This is write-protected, or is not an ordinary file")
    path.parent.mkdir(parents=True, exist_ok=True)
    for abandoned in path.parent.glob(partial_path(path, "*").name):
        with suppress(OSError), ExitStack() as held:
            if abandoned.stat().st_size:  # an empty one may be about to be locked
                _lock(abandoned, held)
                abandoned.unlink()
    with ExitStack() as held, atomic_write(path) as partial, partial.open("xb") as file:
        with suppress(OSError):  # not every file system has locks
            _lock(partial, held)
        with suppress(OSError):
            shutil.copymode(path, partial)
        yield file


def _lock(path: Path, held: ExitStack) -> None:
    """Raises `OSError` if a running writer has the file. Windows needs no lock: it deletes no open file."""
    if sys.platform != "win32":
        fcntl.flock(held.enter_context(path.open("r+b")), fcntl.LOCK_EX | fcntl.LOCK_NB)


def read_checkpoint(path: PathLike) -> dict[str, Any]:
    """Verify a checkpoint file's checksums, and read it with ``weights_only=True``.

    Args:
        path: a dict that was written by :func:`write_checkpoint` or ``torch.save``.

    Returns:
        The dict, with its tensors on the CPU.

    Raises:
        ValueError: the file is damaged, holds arbitrary objects, or is from a later release.
    """
    name = os.fspath(path)
    with open(name, "rb") as file:
        try:
            _verify_checksums(file)
            contents = _load(file)
        except MemoryError:
            raise
        except Exception as error:  # damage can surface as nearly any exception
            raise ValueError(_unreadable_message(name, error)) from error
    if not isinstance(contents, dict):
        raise ValueError(f"{name} holds a {type(contents).__name__}, but a checkpoint is a dict")
    check_version(contents, name)
    return contents


def check_version(checkpoint: Mapping[str, Any], name: str) -> None:
    version = checkpoint.get(VERSION_KEY, VERSION)
    if not isinstance(version, int) or version != VERSION:
        raise ValueError(
            f"{name} has format version {version!r}, but this release of fastcore reads version {VERSION}; "
            "upgrade fastcore-train"
        )


def _verify_checksums(file: BinaryIO) -> None:
    """torch writes a checksum for each record, but does not check it when it reads."""
    if file.read(4) != b"PK\x03\x04":  # torch's old format has none
        return
    with zipfile.ZipFile(file) as archive:
        records = archive.infolist()
        if any(record.external_attr & 0x10 for record in records if not record.is_dir()):
            raise zipfile.BadZipFile("a record is marked as a folder")  # torch would return uninitialised memory
        for record in records if any(record.CRC for record in records) else ():  # a writer may turn them off
            with archive.open(record) as stream:
                while stream.read(1 << 20):
                    pass


def _load(file: BinaryIO) -> Any:
    try:
        file.seek(0)
        return torch.load(file, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        if "numpy" not in str(error):
            raise
    file.seek(0)
    with torch.serialization.safe_globals(NUMPY_SAFE_GLOBALS):
        return StorableConverter(copy=False)(torch.load(file, map_location="cpu", weights_only=True), "it")


def _unreadable_message(name: str, error: Exception) -> str:
    if isinstance(error, pickle.UnpicklingError) and (found := re.search(r"GLOBAL (\S+)", str(error))):
        return (
            f"{name} holds a {found[1]}, and loading that could run code. If you trust the file, read it with "
            "torch.load(path, weights_only=False) and pass the dict to load_checkpoint"
        )
    # torch's own text for a bad pickle is a page of advice to turn the protection off.
    lines = [] if isinstance(error, pickle.UnpicklingError) else str(error).splitlines()
    reason = lines[0] if lines else type(error).__name__
    return f"{name} is damaged, or is not a checkpoint ({reason}); use another copy or an earlier checkpoint"
