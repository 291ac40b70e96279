"""What the values in a user's label files mean."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

MAX_CLASSES = 4096  # the largest brain atlases have about 1,300


@dataclass(frozen=True)
class Labels:
    """Inside the commands, a label map holds class numbers: 0 for the background, and i for `values[i - 1]`."""

    regions: dict[tuple[int, ...], str]  # what the network learns to find: the values that each covers, and its name
    ignored: int | None = None  # marks voxels that nobody labelled
    preferred: tuple[int, ...] = ()  # of values that belong to the same regions, the one to predict

    @classmethod
    def from_config(cls, stored: dict[str, Any]) -> Labels:
        regions = {tuple(values): name for values, name in stored["regions"]}
        return cls(regions, stored["ignored"], tuple(stored["preferred"]))

    def to_config(self) -> dict[str, Any]:
        regions = [[list(values), name] for values, name in self.regions.items()]
        return {"regions": regions, "ignored": self.ignored, "preferred": list(self.preferred)}

    @cached_property
    def values(self) -> list[int]:
        foreground = sorted({value for region in self.regions for value in region} - {0})
        return foreground + ([] if self.ignored is None else [self.ignored])

    @property
    def exclusive(self) -> bool:
        """Whether the regions do not overlap, and region i is the class i + 1."""
        return list(self.regions) == [(value,) for value in self.values if value != self.ignored]

    def membership(self) -> Tensor:
        """Booleans of shape (regions, classes): whether the class is part of the region."""
        return torch.tensor([[value in region for value in (0, *self.values)] for region in self.regions])

    def predictable(self) -> list[int]:
        """The classes that a prediction can hold. Of those that belong to the same regions, it has only one."""
        values, chosen = (0, *self.values), dict[tuple[bool, ...], int]()
        for number, regions in enumerate(map(tuple, self.membership().T.tolist())):
            is_better = regions not in chosen or (chosen[regions] != 0 and values[number] in self.preferred)
            if is_better and values[number] != self.ignored:
                chosen[regions] = number
        return sorted(chosen.values())

    def to_values(self, classes: np.ndarray) -> np.ndarray:
        """Class numbers as the user's own values, in the first of uint8, int16, int32 and int64 that holds them."""
        table = np.array([0, *(0 if value == self.ignored else value for value in self.values)])
        dtype = next((kind for kind in (np.uint8, np.int16, np.int32) if (table.astype(kind) == table).all()), np.int64)
        if (table == np.arange(len(table))).all():
            return classes.astype(dtype, copy=False)
        return table.astype(dtype)[classes]

    def masks(self, device: torch.device) -> Callable[[Tensor], tuple[Tensor, Tensor | None]]:
        """A function from classes (batch, 1, *space) to masks (batch, regions, *space) and the ignored voxels' mask."""
        table = self.membership().to(device)
        numbers, exclusive = torch.arange(1, len(table) + 1, device=device), self.exclusive

        def split(label: Tensor) -> tuple[Tensor, Tensor | None]:
            ignored = None if self.ignored is None else label == table.shape[1] - 1
            if exclusive:
                return label == numbers.to(label.dtype).view(-1, *[1] * (label.dim() - 2)), ignored
            return table[:, label[:, 0].long()].transpose(0, 1).contiguous(), ignored

        return split
