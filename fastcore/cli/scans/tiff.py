"""TIFF pictures and stacks, through tifffile."""

from __future__ import annotations

import json
import math
import re
from pathlib import Path
from typing import Any

import numpy as np
import tifffile

from fastcore.cli.scans.header import Header, check_file_size

_CHANNEL_AXES = "CS"  # tifffile's letters for channels and for a pixel's samples


def read_header(path: Path) -> Header:
    with tifffile.TiffFile(path) as file:
        sizes, order = _layout(file)
        page = file.series[0].keyframe
        rows, columns, *others = (sizes[axis] for axis in order if axis >= 0)
        shape, channels = (rows, columns, math.prod(others)), math.prod(sizes[axis] for axis in order if axis < 0)
        if page.compression == tifffile.COMPRESSION.NONE and not file.is_ome:  # OME may spread over several files
            check_file_size(path, math.prod(sizes) * page.bitspersample // 8, compressed=False)
        if page.photometric == tifffile.PHOTOMETRIC.PALETTE and not file.is_imagej:
            channels *= 3
        alpha = channels in (2, 4) and any(page.extrasamples)
    return Header(path, shape, channels, _affine(path, shape), positioned=False, alpha=alpha)


def read_voxels(header: Header, label: bool) -> np.ndarray:
    with tifffile.TiffFile(header.path) as file:
        sizes, order = _layout(file)
        series = [each.asarray() for each in file.series]
        voxels = (np.stack(series) if len(series) > 1 else series[0]).reshape(sizes)
        voxels = voxels.transpose(order).reshape(-1, *header.shape)
        if len(voxels) < header.channels and not label:
            palette: Any = file.series[0].keyframe.colormap
            voxels = (palette >> 8).astype(np.uint8)[:, voxels].reshape(-1, *header.shape)
    return voxels


def write(path: Path, values: np.ndarray, like: Header) -> None:
    pages = values[..., 0] if values.shape[2] == 1 else np.moveaxis(values, -1, 0)
    tifffile.imwrite(path, pages, photometric="minisblack", compression="zlib")


def _layout(file: tifffile.TiffFile) -> tuple[tuple[int, ...], list[int]]:
    """The stored sizes, and their axes in the order channels, rows, columns, pages. Those of channels are negative."""
    if len({each.shape for each in file.series}) != 1:
        raise ValueError(f"it must hold pages of one shape, but has {[each.shape for each in file.series][:5]}")
    # A stack that was written a page at a time has a series for each.
    sizes, letters = (len(file.series), *file.series[0].shape), "I" + file.series[0].axes
    channels = [axis - len(sizes) for axis, letter in enumerate(letters) if letter in _CHANNEL_AXES]
    pages = [axis for axis, letter in enumerate(letters) if letter not in _CHANNEL_AXES + "YX"]
    if sum(sizes[axis] > 1 for axis in pages) > 1:
        raise ValueError(f"its shape is {sizes[1:]}, with the axes {letters[1:]}; expected one axis of pages at most")
    return sizes, [*channels, letters.index("Y"), letters.index("X"), *pages]


def _affine(path: Path, shape: tuple[int, ...]) -> np.ndarray:
    """In nnU-Net's layout, a.json gives the spacing of the pages, rows and columns of a.tif or a_0000.tif."""
    beside = (path.with_name(f"{stem}.json") for stem in (path.stem, re.sub(r"_[0-9]{4}$", "", path.stem)))
    sidecar = next((each for each in beside if each.is_file()), None) if shape[2] > 1 else None
    fields = json.loads(sidecar.read_bytes()) if sidecar else {}
    spacing = fields.get("spacing", [1, 1, 1]) if isinstance(fields, dict) else [1, 1, 1]
    if np.shape(spacing) != (3,) or not all(isinstance(size, (int, float)) and size > 0 for size in spacing):
        raise ValueError(f"the 'spacing' in {sidecar} is {spacing!r}; expected three positive numbers")
    return np.diag([*spacing[1:], spacing[0], 1.0])
