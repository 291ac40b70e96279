"""Checks one case, and measures what the plan is chosen from."""

from __future__ import annotations

import math
import zlib
from dataclasses import dataclass

import numpy as np

from fastcore.cli.common.errors import UserError
from fastcore.cli.scans import Scan, label_values
from fastcore.cli.scans.labels import MAX_CLASSES, Labels
from fastcore.cli.scans.segments import segment_names
from fastcore.cli.stored_run.plan import closest_axes, kept_axes, nonzero_box
from fastcore.cli.train.cases.listing import Entry
from fastcore.cli.train.cases.reading import ReadOptions, read_scans

_SAMPLED_VOXELS = 2**21  # a larger scan is measured on a coarser grid
_QUANTILES = 400  # per case, shared among its channels


@dataclass(frozen=True)
class Survey:
    """Plain values only, since the ranks exchange them."""

    name: str
    shape: tuple[int, ...]  # (x, y, z)
    channels: int
    affine: list[list[float]]
    positioned: bool  # whether the affine says how the scan lies in the patient
    bounds: list[tuple[int, int]]  # per axis, where the `nonzero_box` starts and stops
    values: list[int]  # those in the label
    centroids: dict[int, list[float]]  # per label value, from -0.5 to 0.5 along each of the scan's axes
    lowest: list[float]  # per channel
    quantiles: list[list[float]]  # per channel, evenly spaced ones of the labelled voxels; empty if there are none
    checksum: int
    segments: dict[int, str]  # the names that the label's file gives its values, if no labels are declared

    @property
    def box(self) -> tuple[slice, ...]:
        return tuple(slice(*pair) for pair in self.bounds)

    def network_axes(self, spatial_dims: int) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """For each of the network's axes, the scan's; and those of the network's that run against the scan's."""
        return closest_axes(np.array(self.affine), kept_axes(self.shape, spatial_dims))

    def spacing(self, spatial_dims: int) -> np.ndarray:
        """Along the network's axes."""
        return np.linalg.norm(np.array(self.affine)[:3, self.network_axes(spatial_dims)[0]], axis=0)


def survey_case(entry: Entry, labels: Labels | None, options: ReadOptions) -> Survey:
    """Read a case in full, so that no fault in its files is left to be found during training."""
    image, label = read_scans(entry.images, entry.label, options)
    header, values = image.header, label_values(label.voxels)
    _check_values(values, labels, entry)
    step = max(1, math.ceil((math.prod(header.shape) / _SAMPLED_VOXELS) ** (1 / 3)))
    coarse = (slice(None), *[slice(None, None, step)] * 3)
    coarse_image, coarse_label = image.voxels[coarse], label.voxels[coarse][0]
    is_labelled = coarse_label != 0
    if labels is not None and labels.ignored in values:
        is_labelled &= coarse_label != labels.ignored
    places = is_labelled.nonzero()
    fractions = [(indices * step + 0.5) / length - 0.5 for indices, length in zip(places, header.shape, strict=True)]
    return Survey(
        name=entry.name,
        shape=header.shape,
        channels=header.channels,
        affine=header.affine.tolist(),
        positioned=header.positioned,
        bounds=[(part.start, part.stop) for part in nonzero_box(image.voxels)],
        values=values,
        centroids=_centroids(coarse_label[places], fractions, values),
        lowest=[float(channel.min()) for channel in coarse_image],
        quantiles=[_quantiles(channel[places], max(8, _QUANTILES // header.channels)) for channel in coarse_image],
        checksum=_checksum(image, label),
        segments={} if labels else {n: name for n, name in segment_names(label.header).items() if n in values},
    )


def _check_values(values: list[int], labels: Labels | None, entry: Entry) -> None:
    if len(values) > MAX_CLASSES + 1:
        raise UserError(f"{entry.label} has {len(values):,} values, but the limit is {MAX_CLASSES:,}; is it an image?")
    if labels is not None and (undeclared := sorted(set(values) - {0, *labels.values})):
        others = f" and {len(undeclared) - 1} more" if len(undeclared) > 1 else ""
        declared = [0, *labels.values] if len(labels.values) < 20 else f"{len(labels.values)} other values"
        raise UserError(
            f"{entry.label} contains the value {undeclared[0]}{others}, but dataset.json declares {declared}"
        )


def _centroids(voxels: np.ndarray, coordinates: list[np.ndarray], values: list[int]) -> dict[int, list[float]]:
    numbers = np.searchsorted(np.array(values, voxels.dtype), voxels)
    counts, sums = np.bincount(numbers), np.transpose([np.bincount(numbers, along) for along in coordinates])
    return {values[number]: (sums[number] / counts[number]).tolist() for number in counts.nonzero()[0]}


def _quantiles(voxels: np.ndarray, count: int) -> list[float]:
    if not len(voxels):
        return []
    sample = np.sort(voxels[:: max(1, len(voxels) // (100 * count))])
    return sample[(2 * np.arange(count) + 1) * len(sample) // (2 * count)].astype(np.float64).tolist()


def _checksum(image: Scan, label: Scan) -> int:
    crc = zlib.crc32(image.header.affine.tobytes())
    for channel in (*image.voxels, *label.voxels):
        crc = zlib.crc32(channel.ravel("F").data, crc)  # the order of most files, so it takes no copy
    return crc
