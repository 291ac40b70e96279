"""Decodes the files of one batch side by side. The libraries that inflate them release the GIL."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from typing import Any, TypeVar

from fastcore._ops.select import threads

Decoded = TypeVar("Decoded")

_MOST_THREADS, _FILES_PER_THREAD = 4, 8  # which bound the memory that waits to be used
_FEWEST_BYTES, _USUAL_BYTES = 1 << 17, 1 << 22  # on disk, of the files that are decoded together

_upcoming: ContextVar[dict[str, Future[Any] | None] | None] = ContextVar("upcoming", default=None)


@contextmanager
def expecting(names: Iterable[Any]) -> Iterator[None]:
    """Say which files the block will read, in order. None of the user's code may run in it: it may write them."""
    files = dict.fromkeys(str(name) for name in names if isinstance(name, (str, os.PathLike)))
    token = _upcoming.set(_upcoming.get() or (files if threads() > 1 else None))
    try:
        yield
    finally:
        _upcoming.reset(token)


def decoded(name: str, decode: Callable[[str], Decoded]) -> Decoded | None:
    """`decode(name)`, or None if the caller is to read the file by itself, as after an error.

    The next files with the same suffix are decoded meanwhile. So `decode` may depend on nothing but that and the file.
    """
    if name not in (upcoming := _upcoming.get() or {}):
        return None
    if upcoming[name] is None:
        count = min(threads(), _MOST_THREADS)
        sizes = _next_sizes(name, upcoming, count)
        if _is_worth_threads(list(sizes.values())):
            # Python starts no pool once the main thread has ended.
            with suppress(RuntimeError), ThreadPoolExecutor(count, "fastcore-decode") as pool:
                upcoming.update({each: pool.submit(decode, each) for each in sizes})
    if upcoming[name] is None:
        upcoming.clear()
        return None
    future: Any = upcoming.pop(name)
    return None if future.exception() else future.result()


def _is_worth_threads(sizes: list[int]) -> bool:
    """They spare at most the time of the files beside the largest. But a large scan's label is slow at any size."""
    return len(sizes) > 1 and (sum(sizes) - max(sizes) >= _FEWEST_BYTES or max(sizes) >= _USUAL_BYTES // 2)


def _next_sizes(first: str, upcoming: dict[str, Any], count: int) -> dict[str, int]:
    """Of enough files to keep that many threads busy."""
    suffix, sizes = os.path.splitext(first)[1], dict[str, int]()
    with suppress(OSError):
        for name in (first, *(name for name, future in upcoming.items() if not future and name.endswith(suffix))):
            sizes[name] = os.path.getsize(name)
            enough = max(_USUAL_BYTES, (count - 0.5) * max(sizes.values()))
            if len(sizes) == count * _FILES_PER_THREAD or sum(sizes.values()) > enough:
                break
    return sizes
