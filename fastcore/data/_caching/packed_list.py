"""Compact storage for the items of MONAI's own `CacheDataset`, which expects a list of them."""

from __future__ import annotations

from collections.abc import MutableSequence
from typing import Any, NamedTuple

from fastcore._compat.processes import is_spawning
from fastcore.data._storage import unpack


class Packed(NamedTuple):
    """An item whose arrays are held in their narrowest dtypes."""

    sample: Any


class PackedList(MutableSequence[Any]):
    """A list whose `Packed` items are unpacked when they are looked at, for good, since the caller may change them.

    A copy or a pickle of it is a plain list.
    """

    def __init__(self, slots: list[Any]) -> None:
        self.slots = slots

    def __len__(self) -> int:
        return len(self.slots)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return [self[each] for each in range(len(self))[index]]
        if type(held := self.slots[index]) is Packed:
            held = self.slots[index] = unpack(held.sample)
        return held

    def __setitem__(self, index: Any, value: Any) -> None:
        self.slots[index] = value

    def __delitem__(self, index: Any) -> None:
        del self.slots[index]

    def insert(self, index: int, value: Any) -> None:
        self.slots.insert(index, value)

    def __add__(self, other: Any) -> list[Any]:
        return [*self, *other]

    def __radd__(self, other: Any) -> list[Any]:
        return [*other, *self]

    def copy(self) -> list[Any]:
        return list(self)

    def __reduce_ex__(self, protocol: Any) -> Any:
        if is_spawning():  # a worker has fastcore
            return PackedList, (self.slots,)
        items = (unpack(held.sample) if type(held) is Packed else held for held in self.slots)
        return list, (), None, items


def packed_sample(cache: Any, slot: Any) -> Any:
    """The packed sample in one slot of a cache. None if that holds anything else."""
    held = cache.slots[slot] if type(cache) is PackedList and slot is not None else None
    return held.sample if type(held) is Packed else None
