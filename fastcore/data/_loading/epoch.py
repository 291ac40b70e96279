"""One pass over a loader, and how far its consumer has got.

Batches are made ahead of their use, so the live random states say nothing about that place. Each batch therefore
comes with the states that followed it, which `commit` keeps once the batch is delivered.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset
from torch.utils.data._utils.pin_memory import pin_memory

from fastcore.data._loading.workers import (
    Fetcher,
    Note,
    Options,
    Processes,
    Task,
    Threads,
    data_sources,
    diverge_data,
    start_iterable_worker,
)
from fastcore.data._resuming.order import Order
from fastcore.data._resuming.random_state import (
    diverge,
    get_globals,
    get_state,
    global_generators,
    is_stateful,
    set_globals,
    set_state,
)


@dataclass
class Crew:
    """A loader's workers, and what they carry from one epoch to the next if they are persistent."""

    seeder: bytes | None = None
    states: list[Any] = field(default_factory=list)
    running: Processes | Threads | None = None


class GlobalUse:
    """Works out which global generators the data draws from, while the model may draw from them on another thread."""

    def __init__(self, known: list[str]) -> None:
        self._certain, self._during, self._between = set(known), set[str](), set[str]()
        # While torch's generator has moved in every step, that is likelier to be dropout than a rare transform.
        self._dropout, self._at_step = True, None
        self._last: dict[str, Any] | None = None

    @property
    def started(self) -> bool:
        return self._last is not None

    def record(self, before: dict[str, Any], after: dict[str, Any]) -> None:
        changed = {name for name in after if after[name] != before[name]}
        if self._last is None:  # the consumer was waiting for this batch, so it was the data
            self._certain |= changed
        else:
            self._between |= {name for name in before if before[name] != self._last[name]}
            self._during |= changed
        self._last = after

    def stepped(self) -> None:
        """Called on the consumer's thread for each batch."""
        if self._dropout:
            state = get_state(torch.default_generator)
            self._dropout, self._at_step = state != self._at_step, state

    def names(self) -> list[str]:
        return sorted(self._certain | (self._during - self._between - ({"torch"} if self._dropout else set())))


class Epoch:
    def __init__(self, loader: DataLoader[Any], options: Options, saved: dict[str, Any] | None) -> None:
        """`saved` is a `place`."""
        threads = options.threads
        self.iterable = isinstance(loader.dataset, IterableDataset)
        self.workers = 0 if self.iterable and threads else loader.num_workers
        self.delivered: int = saved["delivered"] if saved else 0
        self.repeat: int = saved["repeat"] if saved else 0
        self.finished = False
        self.end: Callable[[], None] = lambda: None
        self._options, self._threads, self._ahead, self._saved = options, threads, options.ahead, saved
        self._sources = data_sources(loader.dataset, loader.collate_fn)
        if saved:
            self._sources.set(saved["data"])
            set_globals(saved["globals"])
        elif not self.workers:  # in every epoch, since the user may have seeded all ranks alike again
            diverge_data(loader.dataset, loader.collate_fn, options.rank)
        self._data, self._globals = self._sources.get(), get_globals()
        self._use = GlobalUse(list(saved["globals"]) if saved else [])
        self._order: Order | None = None
        self._states: list[Any] = []
        self._obstacle = None
        if self.iterable and (self.workers or not is_stateful(loader.dataset)):
            self._obstacle = "an iterable data set needs state_dict and load_state_dict methods, and num_workers=0"
        elif self.workers and not loader.in_order and not threads:
            self._obstacle = "with in_order=False, the order of batches depends on timing"

    def open(self, loader: DataLoader[Any], crew: Crew) -> Iterator[tuple[Any, Any]]:
        """Starts the sampler and the workers. Yields each batch with the note to commit."""
        if self.iterable:
            return self._open_iterable(loader)
        reused = bool(self.workers and loader.persistent_workers and crew.seeder)
        order = Order.replay(loader, self._saved["order"], self.delivered) if self._saved else Order(loader, not reused)
        self._order = order
        pins = loader.pin_memory and torch.accelerator.is_available() and not torch.backends.mps.is_available()
        if not self.workers:
            make = Fetcher(loader, self._options).batch
            first = functools.partial(self._diverging, make) if self._options.rank and not self.delivered else make
            noted = (self._noted(make if count else first, indices) for count, indices in enumerate(order))
            return self._pinned(noted, pins)
        if order.seeder and not self._saved:
            crew.seeder, crew.states, crew.running = order.seeder, [None] * self.workers, None
        seeder = torch.Generator((loader.generator or torch.default_generator).device)
        set_state(seeder, crew.seeder)
        running = crew.running or (Threads if self._threads else Processes)(loader, self._options, seeder)
        crew.running = running if loader.persistent_workers else None
        self._states = crew.states
        results, self.end = running.run(
            _tasks(order, self.delivered, list(crew.states), loader.in_order or self._threads)
        )
        batches = (result for result in results if result is not None)
        return (
            self._pinned(self._watch_threads(batches, order, loader.prefetch_factor or 1), pins)
            if self._threads
            else batches
        )

    def commit(self, note: Note) -> None:
        if self.workers and not self.iterable:
            self._states[self.delivered % self.workers] = note.state
        elif not self.workers:
            self._data, self._globals = note.state
            self._use.stepped()
        self.delivered, self.repeat = self.delivered + 1, 0

    def abandon(self) -> None:
        """Takes back the draws for batches that were never delivered, so that the next epoch is reproducible."""
        if not self.finished and not self.workers and self._ahead:
            self._sources.set(self._data, keepers=False)

    def place(self) -> tuple[dict[str, Any], dict[str, Any]]:
        """What a later epoch needs to carry on from here, and the global generators' states."""
        if self._obstacle:
            raise RuntimeError(f"cannot resume this epoch exactly: {self._obstacle}. Save the loader between epochs")
        with self._order.lock if self._order else nullcontext():
            order, now = self._order and self._order.state(), get_globals()
        used = {name: self._globals[name] for name in self._use.names()} if self._globals else {}
        place = {
            "delivered": self.delivered,
            "repeat": self.repeat,
            "order": order,
            "data": self._data,
            "globals": used,
        }
        return place, now | used

    def _open_iterable(self, loader: DataLoader[Any]) -> Iterator[tuple[Any, Any]]:
        if self.workers:
            init, rank = loader.worker_init_fn, self._options.rank
            if rank:
                loader.worker_init_fn = functools.partial(start_iterable_worker, init, loader.collate_fn, rank)
            try:
                source: Any = DataLoader.__iter__(loader)
            finally:
                loader.worker_init_fn = init
            self.end = self.end if loader.persistent_workers else source._shutdown_workers
            return ((batch, None) for batch in source)
        # Threads could not each be told their shard, so one reads it all.
        names = ("batch_size", "collate_fn", "pin_memory", "drop_last", "generator")
        options = {name: getattr(loader, name) for name in names}
        if self._saved:
            options["generator"] = torch.Generator()  # the saved epoch has drawn its seed already
        source = iter(DataLoader(loader.dataset, **options))
        done = object()
        noted = (self._noted(next, source, done) for _ in itertools.count())
        return itertools.takewhile(lambda item: item[0] is not done, noted)

    def _diverging(self, make: Callable[[Any], Any], indices: Any) -> Any:
        """An epoch's first batch. If it draws from a global generator, that becomes the rank's own, and it is remade.

        The others are left alone: a script may count on them to agree between ranks, as for a random split.
        """
        data, before = self._sources.get(), get_globals()
        batch = make(indices)
        if not (used := [name for name, state in get_globals().items() if state != before[name]]):
            return batch
        self._sources.set(data)
        diverge((global_generators()[name] for name in used), self._options.rank)
        return make(indices)

    def _noted(self, make: Callable[..., Any], *arguments: Any) -> tuple[Any, Note]:
        if not self._ahead:
            return make(*arguments), Note((self._sources.get(), {}))
        before = get_globals()
        if not self._use.started:
            self._globals = before
        batch, after = make(*arguments), get_globals()
        self._use.record(before, after)
        return batch, Note((self._sources.get(), after))

    def _watch_threads(self, batches: Iterator[Any], order: Order, each: int) -> Iterator[Any]:
        order.prime((each + 1) * self.workers + 1)  # so that the sampler's own draws are not taken for the threads'
        before = get_globals()
        for first in itertools.islice(batches, 1):
            if get_globals() != before:
                self._obstacle = "the worker threads draw from a global random generator, in an order set by timing"
            yield first
        yield from batches

    @staticmethod
    def _pinned(batches: Iterator[Any], pins: bool) -> Iterator[Any]:
        return ((pin_memory(batch), note) for batch, note in batches) if pins else batches


def _tasks(order: Order, delivered: int, states: list[Any], in_turn: bool) -> Iterator[Task]:
    """Each batch goes to the worker that it would have gone to, and each worker starts from its last delivered one."""
    yield from [Task(idle=True)] * (delivered % len(states))
    for count, indices in enumerate(order):
        rewind = in_turn and count < len(states)
        yield Task(indices, rewind=rewind, state=states[(delivered + count) % len(states)] if rewind else None)
