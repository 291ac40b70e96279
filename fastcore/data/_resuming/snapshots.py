"""Records the random states of batches that are made in the main process, so that an epoch can resume exactly.

A prefetch thread makes batches ahead of their delivery, so the live states are past the place to resume from. A saved
state therefore holds an earlier snapshot, and says which batches to make again from it. That also settles who owns each
global generator: one that moves while those batches are made again belongs to the data, and any other to the training
loop, which gets it back as it was when the state was saved.
"""

from __future__ import annotations

import itertools
import threading
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from fastcore.data._resuming.random_state import StateHolders, get_global_states, set_global_states


@dataclass(frozen=True)
class RngSnapshot:
    """The states just before a batch was made."""

    batch: int
    data: list[Any]
    global_states: dict[str, Any]


class Snapshots:
    """Counts the batches whose making has started, and snapshots the states before some of them."""

    def __init__(self, holders: StateHolders, lock: threading.RLock, first_batch: int) -> None:
        self._holders, self._lock = holders, lock
        self._started = first_batch
        self._snapshots: deque[RngSnapshot] = deque()

    def make(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Make the next batch by calling `function`."""
        with self._lock:
            if self._holders.snapshot_is_due():
                self._snapshots.append(RngSnapshot(self._started, self._holders.get_states(), get_global_states()))
            self._started += 1
        return function(*arguments)

    def drop_outdated(self, delivered: int) -> None:
        while len(self._snapshots) > 1 and self._snapshots[1].batch <= delivered:
            self._snapshots.popleft()

    def resume_point(self, delivered: int) -> dict[str, Any]:
        """The part of a loader's state that `replayed` needs. Call it with the lock held."""
        if self._started == delivered:
            return {"data": self._holders.get_states(), "globals": {}, "replay": None}
        snapshot = next(s for s in reversed(self._snapshots) if s.batch <= delivered)
        return {"data": snapshot.data, "globals": snapshot.global_states, "replay": [snapshot.batch, self._started]}


def replayed(batches: Iterator[Any], place: dict[str, Any]) -> Iterator[Any]:
    """The batches that were not delivered. Those that had been prefetched are made now, while the training loop waits.

    `batches` must start at the snapshot's batch, with the data set's states already restored.
    """
    if not place["replay"]:
        set_global_states(place["globals"])  # version 1 lists those that the data drew from
        return batches
    (first, end), delivered = place["replay"], place["delivered"]
    of_the_loop = get_global_states()
    set_global_states(place["globals"])
    before = get_global_states()
    prefetched: deque[Any] = deque()
    failure = None
    try:
        deque(itertools.islice(batches, delivered - first), maxlen=0)
        prefetched.extend(itertools.islice(batches, end - delivered))
    except Exception as error:  # it belongs after the batches before it
        failure = error
    finally:
        after = get_global_states()
        set_global_states({name: state for name, state in of_the_loop.items() if after[name] == before[name]})
    return _chained(prefetched, failure, batches)


def _chained(prefetched: deque[Any], failure: Exception | None, rest: Iterator[Any]) -> Iterator[Any]:
    while prefetched:
        yield prefetched.popleft()
    if failure:
        raise failure
    yield from rest
