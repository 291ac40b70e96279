"""Draws an epoch's indices from the sampler, in a way that can be replayed."""

from __future__ import annotations

import itertools
import math
import threading
import zlib
from collections import deque
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils.data import BatchSampler, RandomSampler

from fastcore._compat.dataloader import samplers_of
from fastcore._compat.datasets import TorchDataLoader, TorchDataset
from fastcore._distributed import in_group
from fastcore.data._resuming.object_graph import walk
from fastcore.data._resuming.random_state import (
    Counted,
    StateHolders,
    get_global_states,
    get_state,
    set_global_states,
    set_state,
)


def sampler_state_holders(loader: TorchDataLoader[Any]) -> StateHolders:
    samplers = samplers_of(loader)
    return StateHolders(walk(samplers[0], loader.generator, stop_at=(TorchDataset,)), samplers)


class Order:
    """One epoch's indices. It takes the same numbers from the generators as torch's iterator, at the same moments.

    `seeds_workers` draws the workers' base seed, as torch does in every epoch except for running persistent workers.
    """

    def __init__(self, loader: TorchDataLoader[Any], seeds_workers: bool, lock: threading.RLock) -> None:
        self._start = {
            "sources": sampler_state_holders(loader).get_states(),
            "globals": get_global_states(),
            "seeds_workers": seeds_workers,
        }
        self._drawn = self._digest = 0
        self._samplers = samplers_of(loader)
        self._lead = loader.num_workers * (loader.prefetch_factor or 0)  # batches that torch's workers are ahead
        self._closing_draw: int | None = None  # see `_put_off_closing_draw`
        self._waiting: deque[Any] = deque()
        self._failure: Exception | None = None  # of a draw ahead; it belongs after the batches before it
        self._lock = lock  # held during a draw, so that a state is never saved in the middle of one
        self.seed_state: bytes | None = None  # of the generator, just before the workers' base seed was drawn
        self._indices = iter(self._samplers[0])
        if seeds_workers:
            generator = loader.generator or torch.default_generator
            self.seed_state = get_state(generator)
            draw_base_seed(generator)
            if loader.num_workers:  # torch starts the sampler twice then
                self._indices = iter(self._samplers[0])

    @classmethod
    def replay(cls, loader: TorchDataLoader[Any], saved: dict[str, Any], first: int, lock: threading.RLock) -> Order:
        """Draw again all that the saved epoch had drawn. Iteration then starts at batch number `first`."""
        now = get_global_states()
        try:
            sampler_state_holders(loader).set_states(saved["sources"])
            set_global_states(saved["globals"])
            order = cls(loader, saved["seeds_workers"], lock)
            for count in range(saved["drawn"]):
                drawn = order._draw()
                order._waiting += drawn if count >= first else []
                if count == 0 and saved.get("put_off"):
                    order._put_off_closing_draw()
        finally:
            set_global_states(now)
        if saved["digest"] not in (order._digest, None):  # None: it is another rank's order that was saved
            raise RuntimeError(
                "cannot resume exactly: the sampler does not repeat the order of the saved epoch. Build it as before, "
                "and give it a generator of its own, or state_dict and load_state_dict methods"
            )
        return order

    def draw_ahead(self, count: int) -> None:
        """Draw now, until the indices of that many batches are waiting."""
        while len(self._waiting) < count and (drawn := self._draw()):
            self._waiting += drawn

    def prepare_draws(self) -> float:
        """After the first batch: how many more a prefetch thread may take, without using a generator that others share.

        For a sampler that draws as it goes, that is one, whose indices are drawn now.
        """
        if _shuffles_once(self._samplers):
            self._put_off_closing_draw()
            return math.inf
        try:
            self.draw_ahead(1)
        except Exception as error:
            self._failure, self._indices = error, iter(())
        return len(self._waiting) or math.inf

    def catch_up(self, delivered: int | None = None) -> None:
        """Make the draw that was put off: when torch would, or at the end of the pass if the thread got that far."""
        if self._closing_draw and self._closing_draw <= (self._drawn if delivered is None else delivered + self._lead):
            torch.randperm(len(self._samplers[-1]), generator=self._samplers[-1].generator)
            self._closing_draw = None

    def state(self) -> dict[str, Any]:
        return self._start | {"drawn": self._drawn, "digest": self._digest, "put_off": bool(self._closing_draw)}

    def __iter__(self) -> Iterator[Any]:
        while drawn := [self._waiting.popleft()] if self._waiting else self._draw():
            yield drawn[0]
        if self._failure:
            raise self._failure

    def _put_off_closing_draw(self) -> None:
        """A `RandomSampler` ends by drawing a permutation that it does not use. Run it to its end, and undo that."""
        if isinstance(shuffler := self._samplers[-1], RandomSampler) and (generator := shuffler.generator):
            before = get_state(generator)
            self._indices = iter(list(self._indices))
            if get_state(generator) != before:
                set_state(generator, before)
                batch_size = math.prod(each.batch_size for each in self._samplers if isinstance(each, BatchSampler))
                self._closing_draw = len(shuffler) // batch_size + 1

    def _draw(self) -> list[Any]:
        """A list of the next batch's indices as its one item, or an empty list at the end."""
        with self._lock:
            drawn = list(itertools.islice(self._indices, 1))
            self._drawn += 1
            if self._drawn == 1:
                self._advance_epoch()
            if drawn:
                self._digest = zlib.crc32(repr(drawn[0]).encode(), self._digest)
            else:
                self._indices = iter(())
            return drawn

    def _advance_epoch(self) -> None:
        """Done once the order is drawn, so that a distributed sampler's own `epoch` says which epoch comes next."""
        for sampler in self._samplers if in_group() else ():
            if isinstance(getattr(sampler, "epoch", None), Counted):
                sampler.epoch = Counted(sampler.epoch + 1)


def _shuffles_once(samplers: list[Any]) -> bool:
    """Whether the whole order is settled by the time that the first batch is drawn."""
    modules = (getattr(getattr(type(each), "__iter__", type(each)), "__module__", "builtins") for each in samplers)
    is_known = all(module.partition(".")[0] in ("builtins", "torch", "monai", "fastcore") for module in modules)
    innermost = samplers[-1]
    if isinstance(innermost, RandomSampler) and innermost.generator:
        return is_known and not innermost.replacement and len(innermost) <= len(innermost.data_source)
    return is_known and not isinstance(innermost, Iterator)


def draw_base_seed(generator: torch.Generator) -> int:
    """As torch draws it. Each worker's seed is this plus the worker's number."""
    return int(torch.empty((), dtype=torch.int64, device=generator.device).random_(generator=generator))
