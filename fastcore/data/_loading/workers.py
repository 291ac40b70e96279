"""Turns indices into batches: here, on threads or in processes. A worker's random state travels with its batches."""

from __future__ import annotations

import itertools
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import monai.data
import torch
from monai.transforms import Transform
from torch.utils.data import DataLoader, Dataset, IterableDataset
from torch.utils.data._utils import worker as torch_worker

from fastcore._tree import unchanged
from fastcore.data._augment.batch import Fuser
from fastcore.data._loading.transfer import SideStream
from fastcore.data._resuming.object_graph import private_copy, walk
from fastcore.data._resuming.random_state import (
    Sources,
    diverge,
    get_globals,
    global_generators,
    is_stateful,
    set_globals,
)


@dataclass(frozen=True)
class Options:
    """How a pass makes its batches, beyond what torch's loader says."""

    fuse: bool
    misfits: dict[int, str]
    threads: bool  # the workers are threads
    ahead: bool  # another thread iterates
    stream: SideStream | None
    rank: int  # above 0, it is mixed into the random generators


@dataclass
class Task:
    indices: Any = None
    idle: bool = False  # it only moves the turn on to the next worker
    rewind: bool = False  # to `state`, or if that is None to the worker's first
    state: Any = None


@dataclass
class Note:
    """A worker's state after a batch. As an object, it passes through torch's pinning untouched."""

    state: Any


def data_sources(dataset: Any, collate: Any) -> Sources:
    found, within = list(walk(dataset, collate)), {id(dataset): dataset}
    for owner, _, part in found:
        if id(owner) in within:
            within[id(part)] = part
    keepers = (part for part in within.values() if part is dataset or isinstance(part, (Dataset, Transform)))
    return Sources(found, filter(is_stateful, keepers))


def diverge_data(dataset: Any, collate: Any, rank: int, own_process: bool = False) -> None:
    """Gives a rank augmentation of its own. Rank 0 keeps what it would have outside a process group."""
    if not rank:
        return
    if isinstance(dataset, IterableDataset):  # its other generators may pick each rank's items, and so must agree
        transforms = (part for _, _, part in walk(dataset) if isinstance(part, Transform))
        generators = Sources(walk(*transforms, collate)).generators()
    else:
        generators = data_sources(dataset, collate).generators()
        generators += global_generators().values() if own_process else ()
    diverge(generators, rank)


def start_iterable_worker(init: Callable[[int], None] | None, collate: Any, rank: int, worker: int) -> None:
    if init:
        init(worker)
    info: Any = torch.utils.data.get_worker_info()
    diverge_data(info.dataset, collate, rank)


class Fetcher(Dataset[Any]):
    def __init__(self, loader: DataLoader[Any], options: Options, own_process: bool = False) -> None:
        self.dataset, self.collate, self.batched = loader.dataset, loader.collate_fn, loader.batch_sampler is not None
        self.init, self.own_process = loader.worker_init_fn, own_process
        self._sources: Sources | None = None
        self._first: Any = None
        self._fuse, self._misfits, self._rank = options.fuse, options.misfits, options.rank
        self._fuser: Fuser | None = None

    def batch(self, indices: Any) -> Any:
        dataset: Any = self.dataset
        if self._fuser is None:  # on first use, by when a worker has its own data set
            self._fuser = Fuser(dataset, self._fuse, self._misfits)
        try:
            if not self.batched:
                return self.collate(self._fuser.sample(indices) if self._fuser.active else dataset[indices])
            if self._fuser.active:
                return self._fuser.batch(indices, self.collate)
            many = getattr(dataset, "__getitems__", None)
            return self.collate(many(indices) if many else [dataset[index] for index in indices])
        except StopIteration as error:  # it would pass for the end of the epoch
            raise RuntimeError(f"the data set raised StopIteration for {indices}") from error

    def start(self, worker: int) -> None:
        """Runs the user's `worker_init_fn`, which expects to find their data set in the worker's info."""
        object.__setattr__(torch.utils.data.get_worker_info(), "dataset", self.dataset)
        if self.init:
            self.init(worker)
        if self.own_process:
            diverge_data(self.dataset, self.collate, self._rank, own_process=True)

    def __getitem__(self, task: Task) -> Any:
        if self._sources is None:
            self._sources = data_sources(self.dataset, self.collate)
            self._first = self._state(self._sources)
        if task.idle:
            return None
        if task.rewind:
            own, shared = task.state or self._first
            self._sources.set(own)
            set_globals(shared)
        return self.batch(task.indices), Note(self._state(self._sources))

    def _state(self, sources: Sources) -> Any:
        return sources.get(), get_globals() if self.own_process else {}


class Processes:
    """torch's worker processes. They take tasks in turn, and outlive an epoch if they are persistent."""

    def __init__(self, loader: DataLoader[Any], options: Options, seeder: torch.Generator) -> None:
        fetcher, self._feed = Fetcher(loader, options, own_process=True), _Feed()
        names = ("num_workers", "pin_memory", "timeout", "multiprocessing_context", "prefetch_factor")
        settings = {name: getattr(loader, name) for name in (*names, "persistent_workers", "in_order")}
        self._loader = DataLoader(
            fetcher,
            None,
            sampler=self._feed,
            collate_fn=unchanged,
            worker_init_fn=fetcher.start,
            generator=seeder,
            **settings,
        )

    def run(self, tasks: Iterator[Task]) -> tuple[Iterator[Any], Callable[[], None]]:
        """The results, and the function that ends the epoch."""
        self._feed.tasks = tasks
        results: Any = iter(self._loader)
        # torch leaves this to the iterator's destructor, which a traceback would put off.
        return results, (lambda: None) if self._loader.persistent_workers else results._shutdown_workers


class _Feed:
    tasks: Iterator[Task]

    def __iter__(self) -> Iterator[Task]:
        return self.tasks


class Threads:
    """Worker threads that are seeded like processes, each with its own copy of the transforms."""

    def __init__(self, loader: DataLoader[Any], options: Options, seeder: torch.Generator) -> None:
        base = int(torch.empty((), dtype=torch.int64, device=seeder.device).random_(generator=seeder))
        self._ahead, self._timeout = loader.num_workers * (loader.prefetch_factor or 1), loader.timeout or None
        self._fetchers, original = [], data_sources(loader.dataset, loader.collate_fn)
        side = options.stream  # GPU work must go on the stream whose events the consumer waits for
        self._set_up: Any = (torch.cuda.set_stream, (side.stream,)) if side else (None, ())
        for worker in range(loader.num_workers):
            fetcher = Fetcher(loader, options)
            fetcher.dataset, fetcher.collate = private_copy((fetcher.dataset, fetcher.collate))
            if fetcher.init is monai.data.worker_init_fn:
                monai.data.set_rnd(fetcher.dataset, base + worker)
            else:
                _start_as_worker(fetcher, worker, loader.num_workers, base + worker)
            data_sources(fetcher.dataset, fetcher.collate).reseed_copies_of(original, base + worker)
            diverge_data(fetcher.dataset, fetcher.collate, options.rank)
            self._fetchers.append(fetcher)

    def run(self, tasks: Iterator[Task]) -> tuple[Iterator[Any], Callable[[], None]]:
        pools = [ThreadPoolExecutor(1, "fastcore-worker", *self._set_up) for _ in self._fetchers]
        turns = itertools.cycle(zip(pools, self._fetchers, strict=True))
        futures = (pool.submit(fetcher.__getitem__, task) for task, (pool, fetcher) in zip(tasks, turns, strict=False))

        def results() -> Iterator[Any]:
            pending: deque[Future[Any]] = deque(itertools.islice(futures, self._ahead))
            while pending:
                pending[0].exception(self._timeout)
                pending.extend(itertools.islice(futures, 1))
                yield pending.popleft().result()

        def end() -> None:
            for wait in (False, True):
                for pool in pools:
                    pool.shutdown(wait, cancel_futures=True)

        return results(), end


def _start_as_worker(fetcher: Fetcher, worker: int, workers: int, seed: int) -> None:
    """torch has one worker info per process, so the threads' init functions run here, one after the other."""
    before, shared = torch_worker._worker_info, get_globals()
    torch_worker._worker_info = torch_worker.WorkerInfo(
        id=worker, num_workers=workers, seed=seed, dataset=fetcher.dataset
    )
    try:
        fetcher.start(worker)
    finally:
        torch_worker._worker_info = before
        set_globals(shared)  # it is written for a process whose global generators are its own
