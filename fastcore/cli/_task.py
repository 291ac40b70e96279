"""A segmentation task, as the readers hand it to the trainer."""

from __future__ import annotations

import zlib
from dataclasses import dataclass

import numpy as np

from fastcore.cli._labels import Labels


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
