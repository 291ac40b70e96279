"""Draws an epoch's indices from the sampler, in a way that can be replayed."""

from __future__ import annotations

import itertools
import threading
import zlib
from collections import deque
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset

from fastcore.data._loading.ranks import count_epoch, samplers_of
from fastcore.data._resuming.object_graph import walk
from fastcore.data._resuming.random_state import Sources, get_globals, get_state, set_globals


def order_sources(loader: DataLoader[Any]) -> Sources:
    return Sources(walk(loader._index_sampler, loader.generator, fence=(Dataset,)), samplers_of(loader))


class Order:
    """It takes the same numbers from the generators as torch's iterator does, and at the same moments."""

    def __init__(self, loader: DataLoader[Any], seeds_workers: bool) -> None:
        self._start = {"sources": order_sources(loader).get(), "globals": get_globals(), "seeds_workers": seeds_workers}
        self._drawn = self._digest = 0
        self._samplers = samplers_of(loader)
        self._ahead: deque[Any] = deque()
        self.lock = threading.Lock()  # held during a draw
        self.seeder: bytes | None = None  # the state of the generator that the workers' seed came from
        self._indices = iter(loader._index_sampler)
        if seeds_workers:
            generator = loader.generator or torch.default_generator
            self.seeder = get_state(generator)
            torch.empty((), dtype=torch.int64, device=generator.device).random_(generator=generator)
            if loader.num_workers:
                self._indices = iter(loader._index_sampler)

    @classmethod
    def replay(cls, loader: DataLoader[Any], saved: dict[str, Any], delivered: int) -> Order:
        """Draws again all that was drawn, prefetched or not, and keeps what was not delivered."""
        now = get_globals()
        try:
            order_sources(loader).set(saved["sources"])
            set_globals(saved["globals"])
            order = cls(loader, saved["seeds_workers"])
            for count in range(saved["drawn"]):
                drawn = order._draw()
                order._ahead += drawn if count >= delivered else []
        finally:
            set_globals(now)
        if saved["digest"] not in (order._digest, None):  # None: it is another rank's order that was saved
            raise RuntimeError(
                "cannot resume exactly: the sampler does not repeat the order of the saved epoch. Build it as before, "
                "and give it a generator of its own, or state_dict and load_state_dict methods"
            )
        return order

    def prime(self, count: int) -> None:
        """Draw now, until that many are waiting."""
        while len(self._ahead) < count and (drawn := self._draw()):
            self._ahead += drawn

    def state(self) -> dict[str, Any]:
        return self._start | {"drawn": self._drawn, "digest": self._digest}

    def __iter__(self) -> Iterator[Any]:
        while self._ahead:
            yield self._ahead.popleft()
        while drawn := self._draw():
            yield drawn[0]

    def _draw(self) -> list[Any]:
        """The next indices in a list, which is empty at the end."""
        with self.lock:
            self._drawn += 1
            drawn = list(itertools.islice(self._indices, 1))
            if self._drawn == 1:
                count_epoch(self._samplers)
            if drawn:
                self._digest = zlib.crc32(repr(drawn[0]).encode(), self._digest)
            else:
                self._indices = iter(())
            return drawn
