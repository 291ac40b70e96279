"""The values in a label map. Nothing here takes a pass or a copy per class."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from fastcore.cli.common.errors import UserError

_CHUNK = 2**18  # NumPy widens indices to 64 bits, so a whole volume at once would take 8 bytes a voxel
_ROUNDING = 0.01  # NIfTI's scale factors leave whole numbers slightly off


def narrowest_dtype(lowest: int, highest: int) -> np.dtype:
    """The first of uint8, int16, int32 and int64 that holds the range. torch and every viewer know these."""
    kinds = (np.uint8, np.int16, np.int32)
    return np.dtype(next((k for k in kinds if np.iinfo(k).min <= lowest and highest <= np.iinfo(k).max), np.int64))


def as_whole_numbers(voxels: np.ndarray, path: Path) -> np.ndarray:
    if voxels.dtype == np.uint8:
        return voxels
    lowest, highest = round(voxels.min().item()), round(voxels.max().item())
    if max(-lowest, highest) >= 2**63:
        raise UserError(f"{path} has values from {lowest:g} to {highest:g}, which are too large for a label")
    dtype = narrowest_dtype(lowest, highest)
    if voxels.dtype.kind != "f":
        return voxels.astype(dtype, copy=False)
    whole = np.empty_like(voxels, dtype)
    for given, result in _chunks(voxels, whole):
        result[:] = rounded = np.rint(given)
        if (fractions := given[np.abs(given - rounded) >= _ROUNDING]).size:
            raise UserError(
                f"{path} contains the value {fractions[0]:g}, but a label holds whole numbers; "
                "if it was resampled, do so with nearest-neighbour interpolation"
            )
    return whole


def label_values(voxels: np.ndarray) -> list[int]:
    """The values that occur in an integer array, in rising order."""
    found: set[int] = set()
    for chunk in np.nditer(voxels, ["external_loop", "buffered"], buffersize=_CHUNK):
        values = np.asarray(chunk)  # labels come in long runs, so few are left to sort
        found.update(np.unique(values[1:][values[1:] != values[:-1]]).tolist(), values[:1].tolist())
    return sorted(found)


def number_labels(voxels: np.ndarray, values: Sequence[int]) -> np.ndarray:
    """Replace `values[i]` by i + 1, and any other value by 0, in the narrowest dtype."""
    numbers = np.zeros_like(voxels, narrowest_dtype(0, len(values)))
    limits = np.iinfo(voxels.dtype)
    pairs = sorted((value, number) for number, value in enumerate(values, 1) if limits.min <= value <= limits.max)
    if not pairs:
        return numbers
    keys, results = np.array([pair[0] for pair in pairs], voxels.dtype), np.array([pair[1] for pair in pairs])
    if voxels.itemsize <= 2:
        table = np.zeros(2**limits.bits, numbers.dtype)
        table[keys] = results  # negative values count from the end, here and below
        for given, result in _chunks(voxels, numbers):
            result[:] = table.take(given)
    else:
        for given, result in _chunks(voxels, numbers):
            places = np.searchsorted(keys[:-1], given)
            result[:] = np.where(keys[places] == given, results[places], 0)
    return numbers


def _chunks(source: np.ndarray, target: np.ndarray) -> Iterator[tuple[np.ndarray, ...]]:
    flags: list = [["readonly"], ["writeonly"]]
    with np.nditer([source, target], ["external_loop", "buffered"], flags, buffersize=_CHUNK) as chunks:
        yield from chunks
