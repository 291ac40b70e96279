"""Saves and restores what decides the coming batches, as values that load under `weights_only=True`."""

from __future__ import annotations

import copy
import json
import random
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
import xxhash

from fastcore.data._resuming.object_graph import GENERATORS
from fastcore.data._resuming.twister import python_state, twister_state


class Counted(int):
    """A sampler's epoch while the loader counts it. `set_epoch` leaves a plain int, even if the number is the same."""


def get_state(generator: Any) -> Any:
    if isinstance(generator, torch.Generator):
        return generator.get_state().numpy().tobytes()
    if isinstance(generator, random.Random):
        return python_state(generator)
    if isinstance(generator, np.random.Generator):
        state = generator.bit_generator.state
    elif isinstance(generator._bit_generator, np.random.MT19937):
        return twister_state(generator)
    else:
        state = generator.get_state(legacy=False)
    return json.dumps(state, default=np.ndarray.tolist)


def set_state(generator: Any, state: Any) -> None:
    if isinstance(generator, torch.Generator):
        generator.set_state(torch.frombuffer(bytearray(state), dtype=torch.uint8))
    elif isinstance(generator, random.Random):
        generator.setstate((state[0], tuple(state[1]), state[2]))
    elif isinstance(generator, np.random.Generator):
        generator.bit_generator.state = json.loads(state)
    elif isinstance(state, str):
        generator.set_state(json.loads(state))
    else:
        generator.set_state(("MT19937", np.frombuffer(state[0], "<u4"), *state[1:]))


def reseed(generator: Any, number: int) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = type(generator.bit_generator)(number).state
    elif isinstance(generator, np.random.RandomState) and not isinstance(generator._bit_generator, np.random.MT19937):
        bits: Any = generator._bit_generator
        bits.state = type(bits)(number).state
    else:
        (generator.manual_seed if isinstance(generator, torch.Generator) else generator.seed)(number)


def diverge(generators: Iterable[Any], rank: int) -> None:
    """Seeds each from its own state and the rank, so that two that were in step, as for image and label, stay so."""
    for generator in {id(generator): generator for generator in generators}.values():
        # A torch generator's state has padding bytes, which may differ between processes.
        own = isinstance(generator, torch.Generator)
        state = torch.randint(2**62, (2,), generator=generator, device=generator.device).tolist() if own else None
        reseed(generator, xxhash.xxh32_intdigest(repr(state or get_state(generator)).encode(), rank))


def global_generators() -> dict[str, Any]:
    return {"torch": torch.default_generator, "numpy": np.random.mtrand._rand, "python": random._inst}


def get_globals() -> dict[str, Any]:
    return {name: get_state(generator) for name, generator in global_generators().items()}


def set_globals(states: dict[str, Any]) -> None:
    for name, state in states.items():
        set_state(global_generators()[name], state)


def is_stateful(value: Any) -> bool:
    """Whether it follows torchdata's protocol."""
    return (
        hasattr(value, "state_dict")
        and hasattr(value, "load_state_dict")
        and not isinstance(value, (type, torch.nn.Module))
    )


class Sources:
    """The random generators that a `walk` found; and of some objects, `state_dict` and `epoch`."""

    def __init__(self, found: Iterable[tuple[Any, Any, Any]], keepers: Iterable[Any] = ()) -> None:
        shared = list(global_generators().values())
        # By place and not by identity, since a transform may replace its generator as it runs.
        self._places = [
            (owner, key, part)
            for owner, key, part in found
            if isinstance(part, GENERATORS) and not isinstance(part, random.SystemRandom) and part not in shared
        ]
        self._keepers = [
            k for k in keepers if is_stateful(k) or isinstance(getattr(k, "__dict__", {}).get("epoch"), int)
        ]

    def __len__(self) -> int:
        return len(self._places) + len(self._keepers)

    def get(self) -> list[Any]:
        kept = [copy.deepcopy(k.state_dict()) if is_stateful(k) else int(k.epoch) for k in self._keepers]
        return [get_state(generator) for generator in self.generators()] + kept

    def set(self, states: list[Any], keepers: bool = True) -> None:
        for generator, state in zip(self.generators(), states, strict=False):
            set_state(generator, state)
        for keeper, state in zip(self._keepers, states[len(self._places) :], strict=True) if keepers else ():
            if is_stateful(keeper):
                keeper.load_state_dict(copy.deepcopy(state))
            else:
                keeper.epoch = Counted(state) if isinstance(keeper.epoch, Counted) else state

    def reseed_copies_of(self, original: Sources, seed: int) -> None:
        """Seeds each generator that is still a plain copy, since every copy would draw the same numbers."""
        for index, (own, theirs) in enumerate(zip(self.generators(), original.generators(), strict=False)):
            if own is not theirs and get_state(own) == get_state(theirs):
                reseed(own, int(np.random.SeedSequence([seed, index]).generate_state(1)[0]))

    def generators(self) -> list[Any]:
        return [getattr(owner, key, first) if isinstance(key, str) else first for owner, key, first in self._places]
