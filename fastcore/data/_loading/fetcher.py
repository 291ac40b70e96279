"""Turns indices into a batch, in the main process or in a worker, and seeds a worker's copy of the data set."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from monai.transforms import Transform
from torch.utils.data import get_worker_info

from fastcore._compat.dataloader import set_worker_dataset
from fastcore._compat.datasets import IterableDataset, TorchDataLoader, TorchDataset
from fastcore._compat.generators import global_generators
from fastcore._targets.monai.batches import Fuser
from fastcore.data._loading.transfer import SideStream
from fastcore.data._resuming.object_graph import walk
from fastcore.data._resuming.random_state import (
    StateHolders,
    get_global_states,
    reseed_for_rank,
    reseeding_untouched,
    set_global_states,
)


@dataclass(frozen=True)
class Options:
    """How an epoch makes its batches, beyond the settings of torch's loader."""

    fuse: bool
    thread_workers: bool
    gpu: torch.device | None  # that the loader's threads use
    stream: SideStream | None
    rank: int  # above 0, it is mixed into the random generators


@dataclass
class Task:
    """What a worker is asked for."""

    indices: Any = None
    skip: bool = False  # no batch: this only passes the turn to the next worker
    restore: bool = False  # first go back to `state`, or if that is None to the worker's initial state
    state: Any = None
    replay: Sequence[Any] = ()  # the indices of batches to make from `state` and discard


@dataclass
class WorkerState:
    """A worker's states after a batch. torch's pinning, which rebuilds containers, leaves an object alone."""

    state: Any  # None between the intervals
    fallbacks: list[dict[Any, str]]  # of `Fuser.fallbacks`, for the main process's `explain()`


def augmentation_generators(dataset: Any, collate: Any) -> list[Any]:
    """The generators that should differ between workers and between ranks."""
    if not isinstance(dataset, IterableDataset):
        return StateHolders(walk(dataset, collate)).generators()
    # An iterable data set's other generators may pick each worker's or rank's items, and so must agree.
    transforms = (part for _, _, part in walk(dataset) if isinstance(part, Transform))
    return StateHolders(walk(*transforms, collate)).generators()


def reseed_data_for_rank(dataset: Any, collate: Any, rank: int) -> None:
    """Give a rank augmentation of its own. Rank 0 keeps what it would have outside a process group."""
    if rank:
        reseed_for_rank(augmentation_generators(dataset, collate), rank)


@contextmanager
def seeding_worker(dataset: Any, collate: Any, seed: int, rank: int, shared: Sequence[Any] = ()) -> Iterator[None]:
    """Goes around `worker_init_fn`, and seeds the generators that it leaves alone, except those in `shared`.

    They would otherwise be copies of the main process's, and draw the same numbers in every worker and epoch.
    """
    with reseeding_untouched(lambda: [g for g in augmentation_generators(dataset, collate) if g not in shared], seed):
        yield
    reseed_data_for_rank(dataset, collate, rank)


def start_worker_process(init: Callable[[int], None] | None, collate: Any, rank: int, worker: int) -> None:
    """The `worker_init_fn` of every worker process. `init` is the user's."""
    info: Any = get_worker_info()
    with seeding_worker(info.dataset, collate, info.seed, rank):
        if init:
            init(worker)
    if rank and not isinstance(info.dataset, IterableDataset):
        reseed_for_rank(global_generators().values(), rank)


class Fetcher(TorchDataset[Any]):
    """Makes batches. To torch's worker processes it is a data set whose indices are `Task`s."""

    def __init__(self, loader: TorchDataLoader[Any], options: Options, own_process: bool = False) -> None:
        self.dataset, self.collate, self.init = loader.dataset, loader.collate_fn, loader.worker_init_fn
        self._batched, self._own_process = loader.batch_sampler is not None, own_process
        self._persistent = loader.persistent_workers
        self._fuse, self._rank = options.fuse, options.rank
        # These are set on first use, by when a worker has its own data set.
        self._holders: StateHolders | None = None
        self._initial_state: Any = None

    def batch(self, indices: Any) -> Any:
        fuser = Fuser(self.dataset, self._fuse)
        try:
            return fuser.batch(indices, self.collate) if self._batched else self.collate(fuser.sample(indices))
        except StopIteration as error:  # it would pass for the end of the epoch
            raise RuntimeError(f"the data set raised StopIteration for {indices}") from error

    def start_process(self, worker: int) -> None:
        set_worker_dataset(self.dataset)  # the user's `worker_init_fn` expects their data set there, and not this
        start_worker_process(self.init, self.collate, self._rank, worker)

    def __getitem__(self, task: Task) -> tuple[Any, WorkerState | None] | None:
        """The batch, and at intervals the states after it. A persistent worker gives them after every batch."""
        if self._holders is None:
            self._holders = StateHolders.of_data(self.dataset, self.collate)
            self._holders.snapshot_is_due()  # starts the interval: the seed alone gives the initial state
            self._initial_state = self._state(self._holders) if self._persistent else None
        if task.skip:
            return None
        if task.restore and (state := task.state or self._initial_state):
            self._holders.set_states(state[0])
            set_global_states(state[1])
        for indices in task.replay:
            self.batch(indices)
        batch = self.batch(task.indices)
        due = self._persistent or self._holders.snapshot_is_due()
        fallbacks = [dict(noted) for noted in Fuser(self.dataset, self._fuse).fallbacks()]
        state = self._state(self._holders) if due else None
        return batch, WorkerState(state, fallbacks) if due or any(fallbacks) else None

    def _state(self, holders: StateHolders) -> Any:
        return holders.get_states(), get_global_states() if self._own_process else {}
