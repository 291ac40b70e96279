"""Runs tasks on worker processes or worker threads, in turn."""

from __future__ import annotations

import functools
import itertools
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

import torch
from monai.data import set_rnd, worker_init_fn

from fastcore._compat.dataloader import acting_as_worker, shut_down_workers
from fastcore._compat.datasets import TorchDataLoader
from fastcore._tree import unchanged
from fastcore.data._cuda_threads import cuda_thread_initializer
from fastcore.data._loading.fetcher import Fetcher, Options, Task, augmentation_generators, seeding_worker
from fastcore.data._resuming.object_graph import copy_for_thread
from fastcore.data._resuming.order import draw_base_seed
from fastcore.data._resuming.random_state import get_global_states, set_global_states

Run = tuple[Iterator[Any], Callable[[], None]]  # an epoch's results, and the function that ends it


@dataclass
class WorkerPool:
    """A loader's workers. Persistent ones carry all this from one epoch to the next."""

    seed_state: bytes | None = None  # of the generator that their base seed is drawn from
    states: list[Any] = field(default_factory=list)  # each one's latest, among the batches delivered
    running: WorkerProcesses | WorkerThreads | None = None


class WorkerProcesses:
    """torch's worker processes, behind an inner loader whose sampler yields the tasks."""

    def __init__(self, loader: TorchDataLoader[Any], options: Options, seed_generator: torch.Generator) -> None:
        fetcher, self._sampler = Fetcher(loader, options, own_process=True), _TaskSampler()
        names = ("num_workers", "pin_memory", "timeout", "multiprocessing_context", "prefetch_factor")
        settings = {name: getattr(loader, name) for name in (*names, "persistent_workers", "in_order")}
        self._loader = TorchDataLoader(
            fetcher,
            None,
            sampler=self._sampler,
            collate_fn=unchanged,
            worker_init_fn=fetcher.start_process,
            generator=seed_generator,
            **settings,
        )

    def run(self, tasks: Iterator[Task]) -> Run:
        self._sampler.tasks = tasks
        results = iter(self._loader)
        persistent = self._loader.persistent_workers
        return results, (lambda: None) if persistent else functools.partial(shut_down_workers, results)


class _TaskSampler:
    tasks: Iterator[Task]

    def __iter__(self) -> Iterator[Task]:
        return self.tasks


class WorkerThreads:
    """Worker threads that are seeded like processes, each with its own copy of the transforms."""

    def __init__(self, loader: TorchDataLoader[Any], options: Options, seed_generator: torch.Generator) -> None:
        base_seed = draw_base_seed(seed_generator)
        self._in_flight, self._timeout = loader.num_workers * (loader.prefetch_factor or 1), loader.timeout or None
        self._options, self._fetchers = options, []
        shared = augmentation_generators(loader.dataset, loader.collate_fn)  # a copy keeps those in closures
        for worker in range(loader.num_workers):
            fetcher, seed = Fetcher(loader, options), base_seed + worker
            fetcher.dataset, fetcher.collate = copy_for_thread((fetcher.dataset, fetcher.collate))
            with seeding_worker(fetcher.dataset, fetcher.collate, seed, options.rank, shared):
                if fetcher.init is worker_init_fn:
                    set_rnd(fetcher.dataset, seed)
                elif fetcher.init:
                    # torch has one worker info per process, so the functions run here, one after the other.
                    global_states = get_global_states()
                    try:
                        with acting_as_worker(worker, loader.num_workers, seed, fetcher.dataset):
                            fetcher.init(worker)
                    finally:
                        set_global_states(global_states)  # it is written for a process with globals of its own
            self._fetchers.append(fetcher)

    def run(self, tasks: Iterator[Task]) -> Run:
        set_device, side = cuda_thread_initializer(self._options.gpu), self._options.stream

        def start_thread() -> None:
            set_device()
            if side:  # GPU work must go on the stream whose events the training loop waits for
                torch.cuda.set_stream(side.stream)

        pools = [ThreadPoolExecutor(1, "fastcore-worker", start_thread) for _ in self._fetchers]
        turns = itertools.cycle(zip(pools, self._fetchers, strict=True))
        futures = (pool.submit(fetcher.__getitem__, task) for task, (pool, fetcher) in zip(tasks, turns, strict=False))

        def results() -> Iterator[Any]:
            pending: deque[Future[Any]] = deque(itertools.islice(futures, self._in_flight))
            while pending:
                pending[0].exception(self._timeout)
                pending.extend(itertools.islice(futures, 1))
                yield pending.popleft().result()

        def end() -> None:
            for wait in (False, True):
                for pool in pools:
                    pool.shutdown(wait, cancel_futures=True)

        return results(), end
