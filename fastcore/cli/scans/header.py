"""What every format's reader returns, and the limits on its size."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

MAX_VALUES = 2**31  # voxels times channels in one image: 1024 x 1024 x 2048 with one channel
MAX_CHANNELS = 1024
MAX_DEFLATE_RATIO = 1032  # no deflate stream holds more bytes than this for each byte of its own


@dataclass(frozen=True, eq=False)
class Header:
    """A scan without its voxels."""

    path: Path  # a file, or the folder of a DICOM series; for an image with a file per channel, the first
    shape: tuple[int, ...]  # (x, y, z)
    channels: int
    affine: np.ndarray  # (4, 4), float64: from a voxel's index to millimetres in RAS
    positioned: bool = True  # False if the file does not say where it lies, as pictures do not
    alpha: bool = False  # whether the last of the channels is a picture's opacity
    slice_files: tuple[Path, ...] = ()  # a DICOM series' files, in order along z

    @property
    def spacing(self) -> tuple[float, ...]:
        """The distance between neighbouring voxels along x, y and z, in millimetres."""
        return tuple(np.linalg.norm(self.affine[:3, :3], axis=0).tolist())


@dataclass(frozen=True, eq=False)
class Scan:
    header: Header
    voxels: np.ndarray  # (channels, x, y, z)


def describe_shape(shape: Sequence[int]) -> str:
    return str(tuple(shape[:2] if shape[2] == 1 else shape))


def split_shape(stored: Sequence[int]) -> tuple[tuple[int, ...], int]:
    """The shape (x, y, z) and the channel count of a file whose axes after the third are channels."""
    if len(stored) < 2 or min(stored) < 1:
        raise ValueError(f"its shape is {tuple(stored)}, but a scan needs two axes or more, none of them empty")
    return (*map(int, stored), 1)[:3], math.prod(map(int, stored[3:]))


def check_file_size(path: Path, needed: int, compressed: bool) -> None:
    """Refuse a header that claims more bytes than its file can hold, before any memory is set aside for them."""
    size = path.stat().st_size
    if needed > size * (MAX_DEFLATE_RATIO if compressed else 1):
        raise ValueError(
            f"its header needs {needed:,} bytes, but the file has {size:,}; it is cut short, or the header is damaged"
        )
