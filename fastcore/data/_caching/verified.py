"""Remembers which entry files have passed their checksum, so that a later read need not touch all their bytes."""

from __future__ import annotations

import mmap

import xxhash

from fastcore.data._caching.source_files import FileStatus

_SLOTS = 1 << 20

# A hash table in anonymous shared memory, of which only the pages in use take any room. Forked workers share it, or
# each epoch's new workers would read every entry whole again. A collision or a torn write only repeats a check.
_table = memoryview(mmap.mmap(-1, 8 * _SLOTS)).cast("Q")


def is_verified(status: FileStatus) -> bool:
    key = _key(status)
    return _table[key % _SLOTS] == key


def mark_verified(status: FileStatus) -> None:
    key = _key(status)
    _table[key % _SLOTS] = key


def _key(status: FileStatus) -> int:
    return xxhash.xxh3_64_intdigest(ascii(status).encode())
