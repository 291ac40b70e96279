"""What every format's reader returns, and the limits on its size."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

MAX_VALUES = 2**31  # voxels times channels in one image: 1024 x 1024 x 2048 with one channel
MAX_CHANNELS = 1024
MAX_DEFLATE_RATIO = 1032  # no deflate stream holds more bytes than this for each byte of its own
TOLERANCE = 0.1  # in voxels, at the worst corner. Headers round their numbers, but never by this much.
LPS_TO_RAS = np.diag([-1.0, -1.0, 1.0, 1.0])


@dataclass(frozen=True)
class Segment:
    name: str
    layer: int
    stored: int  # its value in that layer
    number: int  # its label value, unless a class has its name


@dataclass(frozen=True, eq=False)
class Layer:
    """Segments that cannot overlap, in all of a segmentation or in a part."""

    number: int
    place: tuple[Any, ...]  # an index into (x, y, z)
    values: np.ndarray


@dataclass(frozen=True, eq=False)
class Header:
    """A scan without its voxels."""

    path: Path  # a file, or the folder of a DICOM series; for an image with a file per channel, the first
    shape: tuple[int, ...]  # (x, y, z)
    channels: int
    affine: np.ndarray  # (4, 4), float64: from a voxel's index to millimetres in RAS
    positioned: bool = True  # False if the file does not say where it lies, as pictures do not
    alpha: bool = False  # whether the last of the channels is a picture's opacity
    unit: float | None = 1.0  # the millimetres in the file's unit, which the affine includes; None if it names none
    other_affine: np.ndarray | None = None  # where other programs put it, as by a NIfTI file's other form
    former_affine: np.ndarray | None = None  # where version 0.2 put it, if that missed its unit or its spacing
    slices: np.ndarray | None = None  # (n, 3): where its stored slices lie, if they are uneven and get resampled
    turn: np.ndarray | None = None  # nibabel's orientation that sets a photo's stored pixels upright
    cropped: bool = False  # whether all that lies outside it is background
    segments: tuple[Segment, ...] = ()
    source: Any = None  # what its format's reader keeps, so that no header is read twice
    parts: tuple[Header, ...] = ()  # those of an image's files

    @property
    def spacing(self) -> tuple[float, ...]:
        """The distance between neighbouring voxels along x, y and z, in millimetres."""
        return tuple(np.linalg.norm(self.affine[:3, :3], axis=0).tolist())

    def slice_indices(self) -> np.ndarray:
        """For each z, its fractional index among the `slices`."""
        assert self.slices is not None
        heights = np.linalg.norm(self.slices - self.slices[0], axis=1) / self.spacing[2]
        return np.interp(range(self.shape[2]), heights, range(len(heights)))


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


def exif_turn(code: object) -> np.ndarray | None:
    """nibabel's orientation that sets rows and columns upright, for the Orientation tag of EXIF and TIFF."""
    signs = dict(enumerate([(1, -1), (-1, -1), (-1, 1), (1, 1), (-1, 1), (-1, -1), (1, -1)], 2))
    if not isinstance(code, int) or code not in signs:
        return None
    return np.array([[int(code > 4), signs[code][0]], [int(code <= 4), signs[code][1]], [2, 1]])


def check_file_size(path: Path, needed: int, compressed: bool) -> None:
    """Refuse a header that claims more bytes than its file can hold, before any memory is set aside for them."""
    size = path.stat().st_size
    if needed > size * (MAX_DEFLATE_RATIO if compressed else 1):
        raise ValueError(
            f"its header needs {needed:,} bytes, but the file has {size:,}; it is cut short, or the header is damaged"
        )
