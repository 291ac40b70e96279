"""A segmentation task, as the readers hand it to the trainer."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from fastcore.cli.scans.labels import Labels
from fastcore.cli.stored_run.placement import Placement
from fastcore.cli.stored_run.plan import Plan


@dataclass(frozen=True)
class Options:
    """The flags that decide the task, and what a resumed run keeps. None leaves the choice to the data."""

    fold: int = 0
    splits: Path | None = None
    match_by_index: bool = False
    stock: bool = False
    spacing: Sequence[float] | None = None
    intensity: str | None = None
    window: Sequence[float] | None = None
    crop_zeros: bool | None = None
    mirror: Sequence[str] | None = None
    plan: Plan | None = None
    names: list[list[str]] | None = None  # of the training cases, and of the held-out ones


@dataclass(frozen=True)
class Case:
    """An image and its label, on the network's grid."""

    name: str
    image: np.ndarray  # (channels, *space), float32, normalised
    label: np.ndarray  # (1, *space), class numbers
    checksum: int  # of the files' contents, to tell whether a resumed run or a cache entry has the same data
    placement: Placement | None = None  # the way back to the scan's own grid; None if there is no other grid
    scan_label: np.ndarray | None = None  # (1, x, y, z), the class numbers on that grid


@dataclass(frozen=True)
class CaseInfo:
    """A case without its voxels. Every rank has this for every case."""

    name: str
    shape: tuple[int, ...]  # the image's, on the network's grid
    checksum: int
    scan_values: int = 0  # voxels times channels, on the scan's own grid


@dataclass(frozen=True)
class Task:
    """Indexing `training` or `held_out` may read and prepare the case each time."""

    name: str
    credit: str
    labels: Labels
    training: Sequence[Case]  # this rank's shard, padded to the same length on all ranks
    held_out: Sequence[Case]  # this rank's shard, which may be empty
    all_training: list[CaseInfo]
    all_held_out: list[CaseInfo]
    plan: Plan = field(default_factory=Plan)
    split: str = ""  # where the held-out cases come from, in words
