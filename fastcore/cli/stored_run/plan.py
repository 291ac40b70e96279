"""The plan of a run: how each scan is prepared for the network, in training and in prediction alike."""

from __future__ import annotations

import math
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
from nibabel.orientations import io_orientation

from fastcore.cli.common.errors import UserError
from fastcore.cli.scans import Header
from fastcore.cli.stored_run.placement import Placement

CROP_MARGIN = 8  # voxels of zeros that are kept around the rest, so that the network sees where that ends
MAX_RESAMPLED_VOXELS = 2**31
MAX_SHRINKING = 100  # a scan whose voxels are this many times finer than the run's has other units
# A window is mapped to the range from 0 to this. It then varies about as much as a standardised channel does, and
# padding with zeros looks like air.
WINDOW_RANGE = 4.0

Window = tuple[float, float]


@dataclass(frozen=True)
class Plan:
    """The defaults take each array as it is stored."""

    spatial_dims: int = 3
    reorient: bool = False  # whether the axes are swapped and reversed to run towards right, anterior and superior
    spacing: tuple[float, ...] | None = None  # in millimetres, along the network's axes; None keeps each scan's
    crop_zeros: bool = False  # whether the border in which all channels are zero is cut off
    windows: tuple[Window | None, ...] = ()  # for each channel. One without a window is standardised per scan.
    mirror_axes: tuple[int, ...] = ()  # the network's axes along which patches are mirrored in training
    reads_units: bool = False  # whether the spacing is from scans read with their units, as they are since version 0.3

    def to_config(self) -> dict[str, Any]:
        """An earlier run's plan stays as it was stored."""
        return {key: value for key, value in asdict(self).items() if value or key != "reads_units"}

    def affine_for(self, header: Header) -> np.ndarray:
        """The affine by which to prepare a new scan. Raises `UserError` as `prepare` does."""
        if self.spacing is None:
            return header.affine
        axes, planned = np.greater(header.shape, 1), np.log(self.spacing).mean()

        def shrinking(affine: np.ndarray) -> float:
            return planned - np.log(np.linalg.norm(affine[:3, :3], axis=0)[axes | ~axes.any()]).mean()

        # An earlier run may have learnt from files whose units it ignored, or from others. Its spacing tells which.
        former = [] if self.reads_units or header.former_affine is None else [header.former_affine]
        affine = min([header.affine, *former], key=lambda each: abs(shrinking(each)))
        if shrinking(affine) > math.log(MAX_SHRINKING):
            raise UserError(
                f"has voxels of {describe_sizes(header.spacing)} mm, but the run's are {describe_sizes(self.spacing)}; "
                "check the units in its header, and in those of the training data"
            )
        return affine

    def prepare(self, voxels: np.ndarray, affine: np.ndarray, stock: bool = False) -> tuple[np.ndarray, Placement]:
        """Crop, reorient, resample and normalise a scan.

        Args:
            voxels: (channels, x, y, z), of any real dtype. They are not changed.
            affine: (4, 4), from a voxel's index to millimetres in RAS.
            stock: whether to resample with MONAI's `Compose`, and not fastcore's.

        Returns:
            The network's input, float32 of shape (channels, *size), and the way back to the scan's grid.

        Raises:
            UserError: if the scan does not suit the plan. The caller puts the scan's name in front of the message.
        """
        placement = self.place(voxels.shape[1:], affine, nonzero_box(voxels) if self.crop_zeros else None)
        image = placement.image_to_network(voxels, stock)
        for channel, window in zip(image, self.windows or [None] * len(image), strict=True):
            if window is None:
                _standardise(channel)
            else:
                _apply_window(channel, *window)
        return image, placement

    def place(self, shape: tuple[int, ...], affine: np.ndarray, box: tuple[slice, ...] | None = None) -> Placement:
        """The placement of a scan with that shape, (x, y, z). `box` is its `nonzero_box`, if the plan crops."""
        if self.spatial_dims == 2 and 1 not in shape:
            raise UserError(f"has shape {shape}, but the run was trained on 2D images")
        if box is None or not self.crop_zeros:
            box = tuple(slice(0, length) for length in shape)
        axes, flipped = kept_axes(shape, self.spatial_dims), tuple[int, ...]()
        if self.reorient:
            axes, flipped = closest_axes(affine, axes)
        size = np.array([box[axis].stop - box[axis].start for axis in axes], np.float64)
        if self.spacing is not None:
            own = np.linalg.norm(affine[:3, axes], axis=0)
            # Rounded twice, so that a header's last digits cannot decide a tie.
            size = np.rint(np.round(size * own / self.spacing, 2)).clip(1)
            if math.prod(size.tolist()) > MAX_RESAMPLED_VOXELS:
                raise UserError(
                    f"has voxels of {describe_sizes(own)} mm, so at the run's spacing of "
                    f"{describe_sizes(self.spacing)} mm it would have more than {MAX_RESAMPLED_VOXELS:,} voxels; "
                    "check the units in its header, or train with a larger --spacing"
                )
        return Placement(tuple(shape), box, axes, flipped, tuple(int(length) for length in size))


def kept_axes(shape: tuple[int, ...], spatial_dims: int) -> tuple[int, ...]:
    """The axes of a scan that the network sees. In 2D, the last that has one voxel is left out."""
    flat = max(axis for axis in range(3) if shape[axis] == 1) if spatial_dims == 2 else None
    return tuple(axis for axis in range(3) if axis != flat)


def closest_axes(affine: np.ndarray, kept: tuple[int, ...]) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The order of those axes that is closest to RAS, and the places in that order that must be reversed."""
    orientation = io_orientation(affine)
    axes = tuple(sorted(kept, key=lambda axis: orientation[axis, 0]))
    return axes, tuple(place for place, axis in enumerate(axes) if orientation[axis, 1] < 0)


def nonzero_box(voxels: np.ndarray) -> tuple[slice, ...]:
    """Where some channel of (channels, x, y, z) is not zero, with a margin. For an empty scan, all of it."""
    occupied = (voxels != 0).any(0)
    plane = occupied.any(2)
    box = []
    for profile in (plane.any(1), plane.any(0), occupied.any((0, 1))):
        start, stop = int(profile.argmax()), len(profile) - int(profile[::-1].argmax())
        box.append(slice(max(start - CROP_MARGIN, 0), min(stop + CROP_MARGIN, len(profile))))
    return tuple(box)


def describe_sizes(sizes: Any) -> str:
    return "x".join(f"{size:.4g}" for size in sizes)


def _standardise(channel: np.ndarray) -> None:
    """To mean 0 and, unless it is constant, standard deviation 1."""
    np.subtract(channel, channel.mean(dtype=np.float64), out=channel, dtype=np.float64, casting="same_kind")
    flat = channel.reshape(-1)
    if spread := math.sqrt(np.einsum("i,i", flat, flat, dtype=np.float64) / flat.size):
        channel /= spread


def _apply_window(channel: np.ndarray, low: float, high: float) -> None:
    np.clip(channel, low, high, out=channel)
    channel -= low
    channel *= WINDOW_RANGE / (high - low)
