"""Saves, restores and reseeds random generators. Saved states are values that load under `weights_only=True`."""

from __future__ import annotations

import copy
import json
import random
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
import xxhash
from monai.transforms import Transform

from fastcore._compat.datasets import TorchDataset
from fastcore._compat.generators import bit_generator_of, global_generators
from fastcore.data._resuming.object_graph import GENERATORS, Edge, walk

# NumPy takes about 45 µs to give one generator's state, and a pipeline has a dozen. So states are saved only this
# often, and resuming makes the batches since then again.
SNAPSHOT_SECONDS = 0.1


class Counted(int):
    """A sampler's `epoch` while the loader advances it.

    `set_epoch` stores a plain int, even for the same number, which tells the loader that the user has taken over.
    """


def get_state(generator: Any) -> Any:
    if isinstance(generator, torch.Generator):
        return generator.get_state().numpy().tobytes()
    if isinstance(generator, random.Random):
        return generator.getstate()
    if isinstance(generator, np.random.Generator):
        return json.dumps(generator.bit_generator.state, default=np.ndarray.tolist)
    state = generator.get_state(legacy=False)
    if state["bit_generator"] != "MT19937":
        return json.dumps(state, default=np.ndarray.tolist)
    key, position = np.asarray(state["state"]["key"], "<u4"), state["state"]["pos"]
    return key.tobytes(), int(position), int(state["has_gauss"]), float(state["gauss"])


def set_state(generator: Any, state: Any) -> None:
    if isinstance(generator, torch.Generator):
        generator.set_state(torch.frombuffer(bytearray(state), dtype=torch.uint8))
    elif isinstance(generator, random.Random):
        generator.setstate((state[0], tuple(state[1]), state[2]))
    elif isinstance(generator, np.random.Generator):
        generator.bit_generator.state = json.loads(state)
    elif isinstance(state, str):
        generator.set_state(json.loads(state))
    else:  # NumPy reads the key one item at a time, which is fastest from a list
        generator.set_state(("MT19937", np.frombuffer(state[0], "<u4").tolist(), *state[1:]))


def get_global_states() -> dict[str, Any]:
    return {name: get_state(generator) for name, generator in global_generators().items()}


def set_global_states(states: dict[str, Any]) -> None:
    for name, state in states.items():
        set_state(global_generators()[name], state)


def reseed(generator: Any, seed: int) -> None:
    """Seed any kind of generator in place."""
    if isinstance(generator, torch.Generator):
        generator.manual_seed(seed)
    elif isinstance(generator, random.Random) or (
        isinstance(generator, np.random.RandomState) and isinstance(bit_generator_of(generator), np.random.MT19937)
    ):
        generator.seed(seed)
    else:
        bits = bit_generator_of(generator)
        bits.state = type(bits)(seed).state


def reseed_for_rank(generators: Iterable[Any], rank: int) -> None:
    """Seed each from its own state and the rank, so that two with equal states, as for image and label, stay equal."""
    for generator in _distinct(generators):
        # A torch generator's state has padding bytes, which may differ between processes.
        of_torch = isinstance(generator, torch.Generator)
        state = torch.randint(2**62, (2,), generator=generator, device=generator.device).tolist() if of_torch else None
        reseed(generator, xxhash.xxh32_intdigest(repr(state or get_state(generator)).encode(), rank))


@contextmanager
def reseeding_untouched(find_generators: Callable[[], list[Any]], seed: int) -> Iterator[None]:
    """Afterwards, seed from `seed` each generator that the block neither seeded nor replaced. Equal ones stay equal."""
    before = {id(generator): (generator, get_state(generator)) for generator in find_generators()}
    yield
    groups: dict[Any, int] = {}
    for generator in _distinct(find_generators()):
        if id(generator) in before and (state := get_state(generator)) == before[id(generator)][1]:
            group = groups.setdefault(state, len(groups))
            reseed(generator, xxhash.xxh32_intdigest(f"{seed} {group}".encode()))


def _distinct(generators: Iterable[Any]) -> Iterable[Any]:
    return {id(generator): generator for generator in generators}.values()


def is_stateful(value: Any) -> bool:
    """Whether it has `state_dict` and `load_state_dict`, as in torchdata's protocol. A model does not count."""
    return (
        hasattr(value, "state_dict")
        and hasattr(value, "load_state_dict")
        and not isinstance(value, (type, torch.nn.Module))
    )


class StateHolders:
    """The objects whose state decides the coming batches, apart from the global generators.

    They are the random generators among `edges`, and those `candidates` that are stateful or have an `epoch`.
    """

    def __init__(self, edges: Iterable[Edge], candidates: Iterable[Any] = ()) -> None:
        shared = list(global_generators().values())
        self._edges = [
            (owner, key, part)
            for owner, key, part in edges
            if isinstance(part, GENERATORS) and not isinstance(part, random.SystemRandom) and part not in shared
        ]
        self.stateful = [
            c for c in candidates if is_stateful(c) or isinstance(getattr(c, "__dict__", {}).get("epoch"), int)
        ]
        self._next_snapshot = 0.0

    @classmethod
    def of_data(cls, dataset: Any, collate: Any, edges: list[Edge] | None = None) -> StateHolders:
        """Those of a data set, its transforms and a collate function. `edges` is their `walk`, if that is at hand."""
        edges = list(walk(dataset, collate)) if edges is None else edges
        within = {id(dataset): dataset}
        for owner, _, part in edges:
            if id(owner) in within:
                within[id(part)] = part
        parts = (p for p in within.values() if p is dataset or isinstance(p, (TorchDataset, Transform)))
        return cls(edges, filter(is_stateful, parts))

    def __len__(self) -> int:
        return len(self._edges) + len(self.stateful)

    def generators(self) -> list[Any]:
        """Attributes are looked up afresh, since `set_random_state` replaces a transform's generator."""
        return [
            getattr(owner, key, first) if isinstance(key, str) and not isinstance(owner, dict) else first
            for owner, key, first in self._edges
        ]

    def get_states(self) -> list[Any]:
        others = [copy.deepcopy(s.state_dict()) if is_stateful(s) else int(s.epoch) for s in self.stateful]
        return [get_state(generator) for generator in self.generators()] + others

    def set_states(self, states: list[Any], generators_only: bool = False) -> None:
        for generator, state in zip(self.generators(), states, strict=False):
            set_state(generator, state)
        for holder, state in () if generators_only else zip(self.stateful, states[len(self._edges) :], strict=True):
            if is_stateful(holder):
                holder.load_state_dict(copy.deepcopy(state))
            else:
                holder.epoch = Counted(state) if isinstance(holder.epoch, Counted) else state

    def snapshot_is_due(self) -> bool:
        """True at first, and then at intervals. Always for stateful objects, whose reads may not bear repeating."""
        now = time.monotonic()
        if now < self._next_snapshot and not self.stateful:
            return False
        self._next_snapshot = now + SNAPSHOT_SECONDS
        return True
