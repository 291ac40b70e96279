"""The other formats that nibabel reads: Analyze, MGH and MINC."""

from __future__ import annotations

import math
from dataclasses import replace
from pathlib import Path
from typing import Any

import nibabel
import numpy as np

from fastcore.cli.scans import nifti
from fastcore.cli.scans.header import Header, check_file_size, split_shape
from fastcore.cli.scans.units import in_units, millimetres


def read_header(path: Path) -> Header:
    volume: Any = nibabel.load(path)
    shape, channels = split_shape(volume.shape)
    data = Path(volume.file_map["image"].filename)
    if data.suffix.lower() != ".bz2":  # which has no useful bound
        needed = math.prod(shape) * channels * volume.get_data_dtype().itemsize
        check_file_size(data, needed, compressed=data.suffix.lower() not in (".img", ".mgh"))
    header = Header(path, shape, channels, volume.affine.astype(np.float64))
    if isinstance(volume.header, nibabel.Nifti1Header):
        file = volume.file_map.get("header", volume.file_map["image"])
        placed = nifti.placed(header, nifti.stored_header(Path(file.filename)))
        return placed if np.allclose(placed.affine, header.affine) else replace(placed, former_affine=header.affine)
    if isinstance(volume.header, nibabel.AnalyzeHeader):
        return in_units(header, [millimetres(volume.header["vox_units"].item().decode(errors="replace"))])
    return header


def read_voxels(header: Header, label: bool) -> np.ndarray:
    volume: Any = nibabel.load(header.path, mmap=False)
    return np.moveaxis(np.asarray(volume.dataobj).reshape((*header.shape, -1), order="F"), -1, 0)
