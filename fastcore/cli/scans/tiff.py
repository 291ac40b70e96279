"""TIFF pictures and stacks, through tifffile."""

from __future__ import annotations

import math
import re
from dataclasses import replace
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import numpy as np
import tifffile

from fastcore.cli.common.errors import UserError
from fastcore.cli.common.json_files import read_json
from fastcore.cli.scans.header import Header, check_file_size, exif_turn
from fastcore.cli.scans.units import millimetres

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
        turn = exif_turn(page.tags.valueof("Orientation"))
        header = Header(path, shape, channels, np.eye(4), positioned=False, alpha=alpha, unit=None, turn=turn)
        if spacing := _spacing_beside(path) if shape[2] > 1 else None:
            return replace(header, affine=np.diag([*spacing, 1.0]), unit=1.0)
        return _calibrated(header, file)


def read_voxels(header: Header, label: bool) -> np.ndarray:
    with tifffile.TiffFile(header.path) as file:
        sizes, order = _layout(file)
        series = [each.asarray() for each in file.series]
        voxels = (np.stack(series) if len(series) > 1 else series[0]).reshape(sizes)
        voxels = voxels.transpose(order).reshape(-1, *header.shape)
        if len(voxels) < header.channels and not label:
            palette: Any = file.series[0].keyframe.colormap
            voxels = (palette >> 8).astype(np.uint8)[:, voxels].reshape(-1, *header.shape)
        elif file.series[0].keyframe.photometric == tifffile.PHOTOMETRIC.MINISWHITE and not label:
            # Like a palette, this only says how a label is shown: tifffile and ImageJ mark plain masks so.
            grey = voxels[: len(voxels) - len(file.series[0].keyframe.extrasamples)]
            highest = 2 ** file.series[0].keyframe.bitspersample - 1
            grey[:] = highest - grey if grey.dtype.kind == "u" else -grey if grey.dtype.kind == "f" else ~grey
    return voxels


def write(path: Path, values: np.ndarray, like: Header) -> None:
    pages = values[..., 0] if values.shape[2] == 1 else np.moveaxis(values, -1, 0)
    options: dict[str, Any] = {}
    if like.former_affine is not None:
        y, x, z = (1000 * length for length in like.spacing)
        axes = "ZYX"[-pages.ndim :]
        if like.source == "ImageJ" and values.dtype in (np.uint8, np.int16):  # it knows no wider integers
            options = {
                "imagej": True,
                "resolution": (1 / x, 1 / y),
                "metadata": {"axes": axes, "spacing": z, "unit": "um"},
            }
        else:
            options = {
                "ome": True,
                "metadata": {"axes": axes, "PhysicalSizeX": x, "PhysicalSizeY": y, "PhysicalSizeZ": z},
            }
    tifffile.imwrite(path, pages, photometric="minisblack", compression="zlib", **options)


def _layout(file: tifffile.TiffFile) -> tuple[tuple[int, ...], list[int]]:
    """The stored sizes, and their axes in the order channels, rows, columns, pages. Those of channels are negative."""
    if len({each.shape for each in file.series}) != 1:
        raise ValueError(f"it must hold pages of one shape, but has {[each.shape for each in file.series][:5]}")
    if file.is_ome and len(file.series) > 1:
        raise ValueError(f"it holds {len(file.series)} separate OME images; save each in a file of its own")
    # A stack that was written a page at a time has a series for each.
    sizes, letters = (len(file.series), *file.series[0].shape), "I" + file.series[0].axes
    channels = [axis - len(sizes) for axis, letter in enumerate(letters) if letter in _CHANNEL_AXES]
    pages = [axis for axis, letter in enumerate(letters) if letter not in _CHANNEL_AXES + "YX"]
    if sum(sizes[axis] > 1 for axis in pages) > 1:
        raise ValueError(f"its shape is {sizes[1:]}, with the axes {letters[1:]}; expected one axis of pages at most")
    return sizes, [*channels, letters.index("Y"), letters.index("X"), *pages]


def _spacing_beside(path: Path) -> list[float] | None:
    """In nnU-Net's layout, a.json gives the spacing of the pages, rows and columns of a.tif or a_0000.tif."""
    beside = (path.with_name(f"{stem}.json") for stem in (path.stem, re.sub(r"_[0-9]{4}$", "", path.stem)))
    sidecar = next((each for each in beside if each.is_file()), None)
    if sidecar is None or not isinstance(fields := read_json(sidecar), dict) or "spacing" not in fields:
        return None
    spacing = fields["spacing"]
    if not (isinstance(spacing, list) and len(spacing) == 3 and all(map(_is_length, spacing))):
        raise UserError(f"{sidecar} has the 'spacing' {spacing!r}; expected three positive numbers")
    return [*spacing[1:], spacing[0]]


def _calibrated(header: Header, file: tifffile.TiffFile) -> Header:
    """With the spacing that OME or ImageJ gives. Any other TIFF's resolution is a printer's."""
    if file.is_ome:
        pixels = ElementTree.fromstring(file.ome_metadata or "").find(".//{*}Pixels")
        fields: Any = {} if pixels is None else pixels.attrib
        sizes = [float(fields.get(f"PhysicalSize{axis}", 0)) for axis in "YXZ"]
        names = [fields.get(f"PhysicalSize{axis}Unit", "um") for axis in "YXZ"]
    elif fields := file.imagej_metadata:
        sizes = [*(1 / each if each else 0 for each in file.pages.first.resolution[::-1]), fields.get("spacing", 1)]
        names = [fields.get(f"{axis}unit", fields.get("unit")) for axis in ("y", "", "z")]
    else:
        return header
    units = [millimetres(name) for name in names]
    if not all(map(_is_length, sizes[:2])) or (sizes == [1, 1, 1] and not any(units)):
        return header
    sizes[2] = sizes[2] if _is_length(sizes[2]) else sizes[0]
    affine = np.diag([*(size * (unit or 1) for size, unit in zip(sizes, units, strict=True)), 1.0])
    source = "OME" if file.is_ome else "ImageJ"
    return replace(header, affine=affine, unit=units[1], former_affine=header.affine, source=source)


def _is_length(size: object) -> bool:
    return isinstance(size, (int, float)) and 0 < size < math.inf
