"""Tells whether the files that a data item names have changed, from their sizes and times."""

from __future__ import annotations

import os
import stat
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import xxhash

from fastcore._tree import leaves

# Formats whose voxels are in a second file, named like the header.
_COMPANIONS = {".mhd": (".raw", ".zraw"), ".nhdr": (".raw", ".raw.gz"), ".hdr": (".img", ".img.gz"), ".img": (".hdr",)}
_LISTING_BUDGET = 64 << 20  # bytes of folder listings that one data set keeps

# Path, size, modification time and change time. A copy can keep the size and the first time, but not the second.
FileStatus = tuple[str, int, int, int]


def file_status(path: str, info: os.stat_result) -> FileStatus:
    return path, info.st_size, info.st_mtime_ns, info.st_ctime_ns


def seconds_until_settled(status: FileStatus) -> float:
    """How long until a further change to the file would show. Two within one tick of its clock get the same time."""
    changed = status[-1]
    tick = 2.0 if changed % 10**9 == 0 else 0.02
    age = time.time() - changed / 1e9
    return tick - age if -tick < age < tick else 0.0


@dataclass(frozen=True)
class Sources:
    """The files and the folders that one item names."""

    files: tuple[FileStatus, ...]
    folders: tuple[FileStatus, ...]

    @classmethod
    def of(cls, item: Any, cache_dir: Path) -> Sources:
        files, folders = [], []
        for path in _paths(item):
            try:
                info = os.stat(path)
                if stat.S_ISREG(info.st_mode):
                    files.append(file_status(path, info))
                elif stat.S_ISDIR(info.st_mode) and not os.path.samefile(path, cache_dir):
                    folders.append(file_status(path, info))
            except (OSError, ValueError):  # text that names no file
                continue
        return cls(tuple(files), tuple(folders))


class Stamper:
    """Computes the stamp that an entry records: a digest of its source files' names, sizes and times.

    A folder, such as a DICOM series, stands for the files directly in it. It is listed once, and again only when its
    own times show that a file was added, removed or renamed.
    """

    def __init__(self) -> None:
        self._listings: dict[str, tuple[FileStatus, bytes]] = {}
        self._listed_bytes = 0
        self._stamps: dict[tuple[Any, ...], tuple[Sources, str]] = {}  # of the items that name a folder

    def __reduce__(self) -> Any:
        return Stamper, ()

    def stamp(self, sources: Sources, run: str | None) -> str:
        """`run` limits the entry to one data set object. The result is `fingerprint([all files' statuses, run])`."""
        if not sources.folders:
            return self._digest(sources, run)
        key = (run, *(status[0] for status in sources.files + sources.folders))
        known = self._stamps.get(key)
        if known is None or known[0] != sources:
            known = self._stamps[key] = sources, self._digest(sources, run)
        return known[1]

    def _digest(self, sources: Sources, run: str | None) -> str:
        digest = xxhash.xxh3_128(b"list\0list\0" + _encoded(sources.files))
        for folder in sources.folders:
            digest.update(self._listing(folder))
        digest.update(f"end\0{run!r}\0end".encode())
        return digest.hexdigest()

    def _listing(self, folder: FileStatus) -> bytes:
        status, listing = self._listings.get(folder[0], (None, b""))
        if status != folder:
            time.sleep(seconds_until_settled(folder))
            files, outdated = _files_in(folder[0]), len(listing)
            time.sleep(max(map(seconds_until_settled, files), default=0.0))
            listing = _encoded(files)
            # A folder that many items share is met early. One that a single item names is not needed again.
            if status or self._listed_bytes < _LISTING_BUDGET:
                self._listings[folder[0]] = folder, listing
                self._listed_bytes += len(listing) - outdated
        return listing


def _paths(item: Any) -> Iterator[str]:
    for leaf in leaves(item):
        if isinstance(leaf, (str, os.PathLike)) and (path := os.fsdecode(leaf)):
            stem, suffix = os.path.splitext(path)
            yield path
            yield from (stem + other for other in _COMPANIONS.get(suffix.lower(), ()))


def _files_in(folder: str) -> tuple[FileStatus, ...]:
    try:
        names = sorted(os.listdir(folder))
    except OSError:
        return ()
    files = []
    for path in (os.path.join(folder, name) for name in names):
        try:
            info = os.stat(path)
        except OSError:  # a broken link, or a file that has just gone
            continue
        if stat.S_ISREG(info.st_mode):
            files.append(file_status(path, info))
    return tuple(files)


def _encoded(files: tuple[FileStatus, ...]) -> bytes:
    """The text that `fingerprint` hashes for these tuples."""
    lines = (f"tuple\0{path!r}\0{size}\0{modified}\0{changed}\0end\0" for path, size, modified, changed in files)
    return "".join(lines).encode(errors="surrogatepass")
