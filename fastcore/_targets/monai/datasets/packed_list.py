"""Holds packed samples for MONAI's own `CacheDataset`, which expects a list of ordinary ones."""

from __future__ import annotations

from collections.abc import MutableSequence
from typing import Any

from fastcore._compat.processes import is_spawning
from fastcore._targets.monai.datasets.storage import restore


class PackedList(MutableSequence[Any]):
    """A list whose samples are restored when they are looked at, for good, since the caller may change them.

    A copy or a pickle of it is a plain list.
    """

    def __init__(self, slots: list[Any]) -> None:
        self.slots = slots

    def __len__(self) -> int:
        return len(self.slots)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return [self[each] for each in range(len(self))[index]]
        sample = self.slots[index] = restore(self.slots[index])
        return sample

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
        # A worker has fastcore.
        return (PackedList, (self.slots,)) if is_spawning() else (list, (), None, map(restore, self.slots))
