"""Reads the next case in a thread, while the current one is worked on."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")


def read_ahead(
    read: Callable[[Item], Result], items: Iterable[Item]
) -> Generator[tuple[Item, Future[Result]], None, None]:
    """Each item with the future of `read(item)`. Reading is at most one item ahead, which bounds the memory."""
    started: deque[tuple[Item, Future[Result]]] = deque()
    reader = ThreadPoolExecutor(1, "fastcore-read")
    try:
        for item in items:
            started.append((item, reader.submit(read, item)))
            if len(started) == 2:
                yield started.popleft()
        yield from started
    finally:
        reader.shutdown(cancel_futures=True)
