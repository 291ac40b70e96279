"""The private parts of torch's `DataLoader` that fastcore's loaders use."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch.utils.data import get_worker_info
from torch.utils.data._utils import worker as _worker
from torch.utils.data._utils.pin_memory import pin_memory

__all__ = ["acting_as_worker", "pin_memory", "samplers_of", "set_worker_dataset", "shut_down_workers"]


def samplers_of(loader: Any) -> list[Any]:
    """The sampler that the loader iterates over, which is its batch sampler if it has one, and each that it wraps."""
    samplers = [loader._index_sampler]  # a subclass may override this
    while (inner := getattr(samplers[-1], "sampler", None)) is not None and all(inner is not s for s in samplers):
        samplers.append(inner)
    return samplers


def shut_down_workers(iterator: Any) -> None:
    """End an iterator's worker processes now. torch leaves that to the destructor, which a traceback would delay."""
    iterator._shutdown_workers()


def set_worker_dataset(dataset: Any) -> None:
    """Make `get_worker_info().dataset` this data set. The info object refuses plain assignment."""
    object.__setattr__(get_worker_info(), "dataset", dataset)


@contextmanager
def acting_as_worker(worker: int, num_workers: int, seed: int, dataset: Any) -> Iterator[None]:
    """Within the block, `get_worker_info()` describes this worker, on every thread of the process."""
    before = _worker._worker_info
    _worker._worker_info = _worker.WorkerInfo(id=worker, num_workers=num_workers, seed=seed, dataset=dataset)
    try:
        yield
    finally:
        _worker._worker_info = before
