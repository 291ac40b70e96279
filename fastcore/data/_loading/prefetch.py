"""Runs an iterator ahead of its consumer, on a thread."""

from __future__ import annotations

import math
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from queue import SimpleQueue
from typing import Any, Generic, TypeVar

import torch

from fastcore.data._cuda_threads import cuda_thread_initializer

T = TypeVar("T")


class _Producer:
    """The thread and its queues. It has no reference to the `BackgroundGenerator`, so dropping that can stop it."""

    def __init__(self, source: Iterator[Any], gpu: torch.device | None) -> None:
        self.source, self.gpu = source, gpu
        self.ready: SimpleQueue[tuple[Any, BaseException | None]] = SimpleQueue()
        self.changes: SimpleQueue[None] = SimpleQueue()  # wakes the thread. Unlike a lock, a finalizer can use it
        self.made, self.limit = 0, 0.0  # numbers of items, since the first
        self.thread: threading.Thread | None = None
        self.stopping = self.filling = self.ended = False

    def allow(self, limit: float) -> None:
        self.limit = limit
        self.changes.put(None)

    def start(self) -> None:
        if self.stopping:  # an interrupt cut the last stop short
            self.stop()
        if self.thread is None and not self.ended:
            set_device = cuda_thread_initializer(self.gpu)
            self.thread = threading.Thread(None, self._produce, "fastcore-prefetch", (set_device,), daemon=True)
            self.thread.start()

    def stop(self) -> None:
        """End the thread once its current item is done. No item is dropped, so `start` can carry on."""
        if thread := self.thread:
            self.stopping = True
            self.changes.put(None)
            if thread is not threading.current_thread():  # the garbage collector may call this from any thread
                thread.join()
                self.thread, self.stopping = None, False

    def fill(self) -> None:
        """Wait until the thread has made all that it may, and has ended."""
        if self.thread and self.thread is not threading.current_thread():
            self.filling = True
            self.changes.put(None)
            self.thread.join()

    def _produce(self, set_device: Callable[[], None]) -> None:
        try:
            set_device()
            while not self.stopping and not (self.filling and self.made >= self.limit):
                if self.made < self.limit:
                    self.ready.put((next(self.source), None))
                    self.made += 1
                else:
                    self.changes.get()
        except BaseException as error:
            self.ended, self.source = True, iter(())
            self.ready.put((None, error))


class BackgroundGenerator(Generic[T]):
    """Prefetches any iterable on a thread. A drop-in for the class of the prefetch_generator package.

    An exception in the iterable is raised here, after the items that came before it. Leaving a ``for`` loop ends the
    thread and drops no item: asking for another starts the thread again. The thread uses the caller's current GPU.

    Args:
        iterable: what to iterate over.
        max_prefetch: how many finished items may wait, while one more is being made. Below 1 is no limit.
        generator: prefetch_generator's name for ``iterable``.

    Example:
        >>> list(BackgroundGenerator((n * n for n in range(4)), max_prefetch=2))
        [0, 1, 4, 9]
    """

    _gpu: torch.device | None = None

    def __init__(self, iterable: Iterable[T] | None = None, max_prefetch: int = 1, *, generator: Any = None) -> None:
        self._producer = _Producer(iter(generator if iterable is None else iterable), self._gpu)
        self._depth = max_prefetch if max_prefetch > 0 else math.inf
        self._taken, self._finished = 0, False
        self._producer.allow(self._limit())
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
        self._taken += 1
        self._producer.allow(self._limit())
        return item

    def _limit(self) -> float:
        """How many items the thread may have made by the time that the next is taken."""
        return self._taken + self._depth + 1

    def next(self) -> T:
        """Wait for the next item, as ``next(self)`` does.

        Returns:
            The item. At the end it raises ``StopIteration``.
        """
        return next(self)

    def close(self) -> None:
        """End the thread, once its current item is done."""
        self._producer.stop()


class BatchPrefetcher(BackgroundGenerator[T]):
    """A loader's prefetch thread. What it does to random generators depends on no timing.

    Args:
        prepare_draws: Called on the consumer's thread while this one waits. It returns how many more batches this one
            may make before the next call, without the sampler touching a generator that others could be using.
    """

    def __init__(
        self, batches: Iterator[T], depth: int, gpu: torch.device | None, prepare_draws: Callable[[], float]
    ) -> None:
        self._gpu, self._prepare_draws = gpu, prepare_draws
        self._prepared: float = 1  # the consumer waits for the first batch, and so draws nothing meanwhile
        super().__init__(batches, depth)

    def __iter__(self) -> Iterator[T]:
        return self

    def _limit(self) -> float:
        if self._taken == self._prepared:
            self._prepared += self._prepare_draws()
        return min(super()._limit(), self._prepared)

    def finish(self) -> None:
        """Fill the buffer first, or the transforms' random state would depend on how far the thread happened to get."""
        try:
            if self._depth < math.inf:
                self._producer.allow(super()._limit())  # the consumer waits, so the sampler may draw
                self._producer.fill()
        finally:
            self.close()
