"""One pass over a loader: it starts the sampler and the workers, and keeps track of what resuming it would need.

A *place* is that resume state. Random generators are not saved after every batch, so resuming may have to *replay*:
make batches that were already delivered, and discard them, only to advance the generators.
"""

from __future__ import annotations

import functools
import itertools
import math
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch

from fastcore._compat.dataloader import pin_memory, shut_down_workers
from fastcore._compat.datasets import IterableDataset, TorchDataLoader
from fastcore._compat.generators import global_generators
from fastcore.data._loading.fetcher import (
    Fetcher,
    Options,
    Task,
    WorkerState,
    reseed_data_for_rank,
    start_worker_process,
)
from fastcore.data._loading.workers import WorkerPool, WorkerProcesses, WorkerThreads
from fastcore.data._resuming.order import Order
from fastcore.data._resuming.random_state import (
    StateHolders,
    get_global_states,
    is_stateful,
    reseed_for_rank,
    set_state,
)
from fastcore.data._resuming.snapshots import Snapshots, replayed

Batches = Iterator[tuple[Any, WorkerState | None]]

# For the keys that a loader's state of version 1 lacks.
PLACE_DEFAULTS: dict[str, Any] = {"replay": None, "worker_replay": None, "exhausted": False}


class Epoch:
    """`holders` are the objects in the data that have random state. `saved` is the `place()` to resume from, if any."""

    def __init__(
        self,
        loader: TorchDataLoader[Any],
        options: Options,
        holders: StateHolders,
        pool: WorkerPool,
        saved: dict[str, Any] | None,
    ) -> None:
        self.iterable = isinstance(loader.dataset, IterableDataset)
        self.num_workers = 0 if self.iterable and options.thread_workers else loader.num_workers
        self.delivered: int = saved["delivered"] if saved else 0
        self.repeat: int = saved["repeat"] if saved else 0  # the loader counts the next batch's deliveries here
        self.finished = False
        self.pool = pool
        self._end_workers: Callable[[], None] = lambda: None
        self._options, self._holders, self._saved = options, holders, saved and PLACE_DEFAULTS | saved
        self._lock = threading.RLock()  # a signal handler may save the state while its own thread holds this
        self._order: Order | None = None
        self._worker_replay: list[int] = []  # for each worker, the first batch that its saved state does not cover
        self._stream_length: int | None = None  # in batches, once a short one shows that an iterable has ended
        self._first_to_make = self._saved["replay"][0] if self._saved and self._saved["replay"] else self.delivered
        self._snapshots = Snapshots(holders, self._lock, self._first_to_make)
        if saved:
            holders.set_states(saved["data"])
        elif not self.num_workers:  # in every epoch, since the user may have seeded all ranks alike again
            reseed_data_for_rank(loader.dataset, loader.collate_fn, options.rank)
        self._why_not_resumable = None
        if self.iterable and (self.num_workers or not is_stateful(loader.dataset)):
            self._why_not_resumable = (
                "an iterable data set needs state_dict and load_state_dict methods, and num_workers=0"
            )
        elif self.num_workers and not loader.in_order and not options.thread_workers:
            self._why_not_resumable = "with in_order=False, the order of batches depends on timing"

    def open(self, loader: TorchDataLoader[Any]) -> Batches:
        """Start the sampler and the workers. Pass each item's second part to `mark_delivered` once it is delivered."""
        if self.num_workers:
            return self._iterable_on_workers(loader) if self.iterable else self._on_workers(loader)
        batches = self._iterable_in_process(loader) if self.iterable else self._in_process(loader)
        return ((batch, None) for batch in (replayed(batches, self._saved) if self._saved else batches))

    def prepare_draws(self) -> float:
        """See `Order.prepare_draws`. An iterable data set has no sampler."""
        return self._order.prepare_draws() if self._order else math.inf

    def mark_delivered(self, worker_state: WorkerState | None) -> None:
        if worker_state and worker_state.state is not None:
            worker = self.delivered % self.num_workers
            self.pool.states[worker], self._worker_replay[worker] = worker_state.state, self.delivered + 1
        self.delivered, self.repeat = self.delivered + 1, 0
        self._snapshots.drop_outdated(self.delivered)
        if self._order:
            self._order.catch_up(self.delivered)

    def end(self) -> None:
        self._end_workers()
        if self._order:
            self._order.catch_up()

    def place(self) -> tuple[dict[str, Any], dict[str, Any]]:
        """What a later epoch needs to carry on from here, and the global generators' states."""
        if self._why_not_resumable:
            raise RuntimeError(
                f"cannot resume this epoch exactly: {self._why_not_resumable}. Save the loader between epochs"
            )
        place = PLACE_DEFAULTS | {"delivered": self.delivered, "repeat": self.repeat}
        with self._lock:
            place["order"] = self._order and self._order.state()
            place["exhausted"] = self.delivered == self._stream_length
            if self.num_workers:
                place |= {"data": self._holders.get_states(), "globals": {}, "worker_replay": list(self._worker_replay)}
            else:
                place |= self._snapshots.resume_point(self.delivered)
            return place, get_global_states()

    def _start_order(self, loader: TorchDataLoader[Any], first: int, seeds_workers: bool) -> Order:
        if self._saved:
            self._order = Order.replay(loader, self._saved["order"], first, self._lock)
        else:
            self._order = Order(loader, seeds_workers, self._lock)
        return self._order

    def _in_process(self, loader: TorchDataLoader[Any]) -> Iterator[Any]:
        order, make = self._start_order(loader, self._first_to_make, True), Fetcher(loader, self._options).batch
        first = (
            functools.partial(self._first_batch_of_rank, make)
            if self._options.rank and not self._first_to_make
            else make
        )
        batches = (self._snapshots.make(make if count else first, indices) for count, indices in enumerate(order))
        return map(pin_memory, batches) if _pins(loader) else batches

    def _first_batch_of_rank(self, make: Callable[[Any], Any], indices: Any) -> Any:
        """If the batch draws from a global generator, that one is reseeded for this rank, and the batch is made again.

        The others are left alone: a script may count on them to agree between ranks, as for a random split.
        """
        data, before = self._holders.get_states(), get_global_states()
        batch = make(indices)
        if not (used := [name for name, state in get_global_states().items() if state != before[name]]):
            return batch
        self._holders.set_states(data)
        reseed_for_rank((global_generators()[name] for name in used), self._options.rank)
        return make(indices)

    def _on_workers(self, loader: TorchDataLoader[Any]) -> Batches:
        threads, saved = self._options.thread_workers, self._saved
        self._worker_replay = list((saved and saved["worker_replay"]) or [self.delivered] * self.num_workers)
        reused = bool(loader.persistent_workers and self.pool.seed_state)
        order = self._start_order(loader, min(self._worker_replay), not reused)
        if order.seed_state and not saved:
            self.pool = WorkerPool(order.seed_state, [None] * self.num_workers)
        seed_generator = torch.Generator((loader.generator or torch.default_generator).device)
        set_state(seed_generator, self.pool.seed_state)
        workers = self.pool.running or (WorkerThreads if threads else WorkerProcesses)(
            loader, self._options, seed_generator
        )
        self.pool.running = workers if loader.persistent_workers else None
        round_robin = loader.in_order or threads
        tasks = _tasks(order, self.delivered, list(self.pool.states), list(self._worker_replay), round_robin)
        results, self._end_workers = workers.run(tasks)
        batches: Batches = (result for result in results if result is not None)
        if not threads:
            return batches
        batches = self._checking_globals(batches, order, loader.prefetch_factor or 1)
        return ((pin_memory(batch), state) for batch, state in batches) if _pins(loader) else batches

    def _checking_globals(self, batches: Batches, order: Order, prefetch_factor: int) -> Batches:
        """If a global generator changes before the first batch, a worker thread used it, which rules out resuming."""
        # The sampler draws first, so that its draws are not taken for theirs.
        order.draw_ahead(self.delivered - min(self._worker_replay) + (prefetch_factor + 1) * self.num_workers + 1)
        before = get_global_states()
        for first in itertools.islice(batches, 1):
            if get_global_states() != before:
                self._why_not_resumable = (
                    "the worker threads draw from a global random generator, in an order set by timing"
                )
            yield first
        yield from batches

    def _iterable_on_workers(self, loader: TorchDataLoader[Any]) -> Batches:
        init = loader.worker_init_fn
        loader.worker_init_fn = functools.partial(start_worker_process, init, loader.collate_fn, self._options.rank)
        try:
            source = TorchDataLoader.__iter__(loader)
        finally:
            loader.worker_init_fn = init
        if not loader.persistent_workers:
            self._end_workers = functools.partial(shut_down_workers, source)
        return ((batch, None) for batch in source)

    def _iterable_in_process(self, loader: TorchDataLoader[Any]) -> Iterator[Any]:
        """Also for thread workers, which could not each be told their shard: one thread reads it all."""
        if self._saved and self._saved["exhausted"]:  # its state is that of the next pass already
            self._stream_length = self.delivered
            return iter(())
        collate_fn, batch_size, numbers = loader.collate_fn, loader.batch_size, itertools.count(self._first_to_make + 1)

        def collate(items: Any) -> Any:
            count = next(numbers)
            if batch_size and len(items) < batch_size:
                self._stream_length = count
            return collate_fn(items)

        options = {name: getattr(loader, name) for name in ("batch_size", "pin_memory", "drop_last", "generator")}
        if self._saved:
            options["generator"] = torch.Generator()  # the saved epoch has drawn its seed already
        source = iter(TorchDataLoader(loader.dataset, collate_fn=collate, **options))
        if self._why_not_resumable:
            return source
        end = object()
        batches = (self._snapshots.make(next, source, end) for _ in itertools.count())
        return itertools.takewhile(lambda batch: batch is not end, batches)


def _pins(loader: TorchDataLoader[Any]) -> bool:
    return loader.pin_memory and torch.accelerator.is_available() and not torch.backends.mps.is_available()


def _tasks(
    order: Order, delivered: int, states: list[Any], replay_from: list[int], round_robin: bool
) -> Iterator[Task]:
    """Batch `n` goes to worker `n % workers`, which first returns to where its last delivered batch left it."""
    workers = len(states)
    yield from [Task(skip=True)] * (delivered % workers)  # so that the next batch goes to its own worker
    replays: list[list[Any]] = [[] for _ in states]
    for number, indices in enumerate(order, min(replay_from)):
        worker = number % workers
        if number < delivered:
            replays[worker] += [indices] * (number >= replay_from[worker])
        elif round_robin and number < delivered + workers:
            yield Task(indices, restore=True, state=states[worker], replay=replays[worker])
        else:
            yield Task(indices)
