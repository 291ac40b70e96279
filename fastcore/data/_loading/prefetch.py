"""Runs an iterator ahead of its consumer, on a thread."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Iterable, Iterator
from queue import SimpleQueue
from typing import Any, Generic, TypeVar

T = TypeVar("T")


class _Producer:
    """The thread's side. It holds no reference to the consumer's, so that dropping that ends the thread."""

    def __init__(self, source: Iterator[Any], depth: int) -> None:
        self.source, self.bounded = source, depth > 0
        self.ready: SimpleQueue[tuple[Any, BaseException | None]] = SimpleQueue()
        self.room: SimpleQueue[None] = SimpleQueue()
        self.thread: threading.Thread | None = None
        self.stopping = self.ended = False
        for _ in range(depth + 1):
            self.make_room()

    def make_room(self) -> None:
        if self.bounded:
            self.room.put(None)

    def start(self) -> None:
        if self.stopping:  # an interrupt cut the last stop short
            self.stop()
        if self.thread is None and not self.ended:
            self.thread = threading.Thread(target=self._produce, name="fastcore-prefetch", daemon=True)
            self.thread.start()

    def stop(self) -> None:
        """End the thread once the item in the making is done. Nothing is dropped, so `start` carries on."""
        if thread := self.thread:
            if not self.stopping:
                self.stopping = True
                self.make_room()
            if thread is not threading.current_thread():  # the collector may call this from any thread
                thread.join()
                self.thread, self.stopping = None, False

    def _produce(self) -> None:
        try:
            while True:
                if self.bounded:
                    self.room.get()
                if self.stopping:
                    return
                self.ready.put((next(self.source), None))
        except BaseException as error:
            self.ended, self.source = True, iter(())
            self.ready.put((None, error))


class BackgroundGenerator(Generic[T]):
    """Iterates over ``iterable`` on a thread, with up to ``max_prefetch`` items waiting and one more in the making.

    A ``max_prefetch`` below 1 is no limit. An exception in the iterable is raised here, after the items that came
    before it. Leaving a ``for`` loop ends the thread, and asking for another item starts it again.
    """

    def __init__(self, iterable: Iterable[T] | None = None, max_prefetch: int = 1, *, generator: Any = None) -> None:
        # `generator` is prefetch_generator's name for the first argument.
        self._producer = _Producer(iter(generator if iterable is None else iterable), max_prefetch)
        self._finished = False
        # This also runs at exit: a thread that is inside torch when the interpreter ends aborts the process.
        weakref.finalize(self, self._producer.stop)
        self._producer.start()

    def __iter__(self) -> Iterator[T]:
        try:
            while True:
                try:
                    yield next(self)
                except StopIteration:
                    return
        finally:
            self.close()

    def __next__(self) -> T:
        if self._finished:
            raise StopIteration
        self._producer.start()
        try:
            item, error = self._producer.ready.get()
        except BaseException:
            self.close()
            raise
        if error is not None:
            self._finished = True
            self.close()
            raise error
        self._producer.make_room()
        return item

    def next(self) -> T:
        """The next item, as ``next(self)``."""
        return next(self)

    def close(self) -> None:
        """End the thread, once the item in the making is done."""
        self._producer.stop()
