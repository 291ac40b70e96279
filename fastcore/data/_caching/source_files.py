"""Tells whether the files that a data item names have changed."""

from __future__ import annotations

import os
import stat
import time
from pathlib import Path
from typing import Any

from fastcore._tree import leaves

# Formats whose voxels are in a second file, named like the header.
_COMPANIONS = {".mhd": (".raw", ".zraw"), ".nhdr": (".raw", ".raw.gz"), ".hdr": (".img", ".img.gz"), ".img": (".hdr",)}

Stamp = tuple[str, int, int, int]


def stamps(item: Any, cache_dir: Path) -> list[Stamp]:
    """The name, size and times of each file. A folder, such as a DICOM series, stands for the files right in it."""
    paths: list[str] = []
    for leaf in leaves(item):
        if isinstance(leaf, (str, os.PathLike)) and (path := os.fsdecode(leaf)):
            stem, suffix = os.path.splitext(path)
            paths += [path, *(stem + other for other in _COMPANIONS.get(suffix.lower(), ()))]
    found, named = [], len(paths)
    for index, path in enumerate(paths):
        try:
            info = os.stat(path)
            if stat.S_ISREG(info.st_mode):
                # A copy can keep the size and the modification time, but not the change time.
                found.append((path, info.st_size, info.st_mtime_ns, info.st_ctime_ns))
            elif stat.S_ISDIR(info.st_mode) and index < named and not os.path.samefile(path, cache_dir):
                paths += [os.path.join(path, name) for name in sorted(os.listdir(path))]
        except (OSError, ValueError):  # text that names no file
            continue
    return found


def unsettled(found: list[Stamp]) -> float:
    """Seconds until a change to any of the files would show: two within one tick of the file system's clock do not."""
    waits = [0.0]
    for *_, changed in found:
        tick = 2.0 if changed % 10**9 == 0 else 0.02
        age = time.time() - changed / 1e9
        waits += [tick - age] if -tick < age < tick else []
    return max(waits)
