"""Saves what random transforms have drawn, and their generators, so that they can draw the same again."""

from __future__ import annotations

import copy
import functools
from collections.abc import Iterable, Iterator
from numbers import Number
from typing import Any

import numpy as np
from monai.transforms import RandDeformGrid, RandGaussianNoise, Randomizable

from fastcore._compat.twister import read_twister, write_twister

# The generator of these keeps a spare normal deviate, which only NumPy's slow `get_state` gives.
_DRAW_NORMALS = (RandGaussianNoise, RandDeformGrid)


class Draws:
    """The state of some transforms, and of their random parts, when this was made."""

    def __init__(self, transforms: Iterable[Any]) -> None:
        self._saved = [(part, vars(part).copy(), _state(part)) for part in _random_parts(transforms)]

    def restore(self) -> None:
        for part, attributes, state in self._saved:
            vars(part).update(attributes)
            for name in vars(part).keys() - attributes.keys():
                delattr(part, name)
            if type(state) is bytes:
                write_twister(part.R, state)
            elif isinstance(part.R, np.random.Generator):
                part.R.bit_generator.state = state
            else:
                part.R.set_state(state)

    def visible_state(self) -> list[tuple[str, Any]]:
        """What the user's code could read from the same transforms now, by name, in a form that `==` compares."""
        found: list[tuple[str, Any]] = []
        for part, _, _ in self._saved:
            name, numbers = type(part).__name__, {key: v for key, v in vars(part).items() if isinstance(v, Number)}
            found += [(f"{name}.{key}", f"{value:.6g}") for key, value in sorted(numbers.items()) if key[0] != "_"]
            found.append((f"the next draw of {name}", copy.deepcopy(part.R).normal(size=2).tolist()))
        return found


def _random_parts(values: Iterable[Any]) -> Iterator[Any]:
    for value in values:
        if _is_random(value.__class__):
            yield value
            yield from _random_parts(vars(value).values())


@functools.lru_cache(maxsize=1024)
def _is_random(kind: type) -> bool:
    """An abstract class is slow to ask, and each attribute is asked about for each sample."""
    return issubclass(kind, Randomizable)


@functools.lru_cache(maxsize=1024)
def _draws_normals(kind: type) -> bool:
    return issubclass(kind, _DRAW_NORMALS)


def _state(part: Any) -> Any:
    """A program may have set `R` to a `Generator`, or to the module `np.random`."""
    if isinstance(generator := part.R, np.random.Generator):
        return generator.bit_generator.state
    is_plain = type(generator) is np.random.RandomState and not _draws_normals(part.__class__)
    return (is_plain and read_twister(generator)) or generator.get_state(legacy=False)
