"""A segmentation task, as the readers hand it to the trainer."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Case:
    name: str
    image: np.ndarray  # (channels, *space), float32, standardised
    label: np.ndarray  # (1, *space), integers: 0 is background and i is Task.classes[i - 1]


@dataclass(frozen=True)
class Task:
    name: str
    credit: str
    classes: dict[int, str]  # the foreground: each label's value in the files, and its name
    training: list[Case]
    held_out: list[Case]
    epochs: int  # unless the user says otherwise


def standardise(image: np.ndarray) -> np.ndarray:
    """Each channel with mean 0 and, unless it is constant, standard deviation 1."""
    axes = tuple(range(1, image.ndim))
    mean = image.mean(axes, keepdims=True, dtype=np.float64)
    spread = image.std(axes, keepdims=True, dtype=np.float64)
    return np.ascontiguousarray((image - mean) / np.where(spread > 0, spread, 1), dtype=np.float32)
