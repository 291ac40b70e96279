"""A segmentation task, as the readers hand it to the trainer."""

from __future__ import annotations

import zlib
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor


@dataclass(frozen=True)
class Labels:
    """What the values in the label files mean. A case's label holds 0 for background and i for `values[i - 1]`."""

    regions: dict[tuple[int, ...], str]  # one per output channel: the values that it covers, and its name
    ignored: int | None = None  # marks voxels that nobody labelled

    @property
    def values(self) -> list[int]:
        foreground = sorted({value for region in self.regions for value in region} - {0})
        return foreground + ([] if self.ignored is None else [self.ignored])

    @property
    def exclusive(self) -> bool:
        """Whether the classes do not overlap, and channel i is the label i + 1."""
        return list(self.regions) == [(value,) for value in self.values if value != self.ignored]

    def masks(self, device: torch.device) -> Callable[[Tensor], tuple[Tensor, Tensor | None]]:
        """A function from labels (batch, 1, *space) to masks (batch, channels, *space) and the ignored voxels' mask."""
        table = torch.tensor([[value in region for value in (0, *self.values)] for region in self.regions]).to(device)
        numbers, exclusive = torch.arange(1, len(table) + 1, device=device), self.exclusive

        def split(label: Tensor) -> tuple[Tensor, Tensor | None]:
            ignored = None if self.ignored is None else label == table.shape[1] - 1
            if exclusive:
                return label == numbers.view(-1, *[1] * (label.dim() - 2)), ignored
            return table[:, label[:, 0].long()].transpose(0, 1).contiguous(), ignored

        return split


@dataclass(frozen=True)
class Case:
    name: str
    image: np.ndarray  # (channels, *space), float32, standardised
    label: np.ndarray  # (1, *space), integers
    checksum: int  # of the voxels as they were read, to tell whether a resumed run has the same data


@dataclass(frozen=True)
class CaseInfo:
    """A case without its voxels. Every rank has this for every case."""

    name: str
    shape: tuple[int, ...]  # the image's
    checksum: int


@dataclass(frozen=True)
class Task:
    name: str
    credit: str
    labels: Labels
    training: list[Case]  # this rank's shard, padded to the same length on all ranks
    held_out: list[Case]  # this rank's shard, which may be empty
    all_training: list[CaseInfo]
    all_held_out: list[CaseInfo]
    epochs: int  # the default for --epochs


def case_info(case: Case) -> CaseInfo:
    return CaseInfo(case.name, case.image.shape, case.checksum)


def checksum(image: np.ndarray, label: np.ndarray) -> int:
    return zlib.crc32(np.ascontiguousarray(label).data, zlib.crc32(np.ascontiguousarray(image).data))


def standardise(image: np.ndarray) -> np.ndarray:
    """Each channel with mean 0 and, unless it is constant, standard deviation 1."""
    axes = tuple(range(1, image.ndim))
    mean = image.mean(axes, keepdims=True, dtype=np.float64)
    spread = image.std(axes, keepdims=True, dtype=np.float64)
    return np.ascontiguousarray((image - mean) / np.where(spread > 0, spread, 1), dtype=np.float32)
