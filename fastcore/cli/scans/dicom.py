"""A folder that holds one DICOM series, through SimpleITK."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path

import numpy as np
import SimpleITK as sitk

from fastcore.cli.scans import itk
from fastcore.cli.scans.formats import DICOM_FILE
from fastcore.cli.scans.header import Header

_TOLERANCE = 0.1  # how far a slice may lie from its place in an even stack, as a share of the step


def series_ids(folder: Path) -> tuple[str, ...]:
    return sitk.ImageSeriesReader.GetGDCMSeriesIDs(itk.as_text(folder))


def read_header(folder: Path) -> Header:
    found = series_ids(folder)
    if len(found) != 1:
        raise ValueError(f"it holds {len(found) or 'no'} series of DICOM images; give each series a folder of its own")
    files = [Path(name) for name in sitk.ImageSeriesReader.GetGDCMSeriesFileNames(str(folder), found[0])]
    names = {file.name for file in files}
    for path in sorted(folder.iterdir()):  # GDCM passes over a damaged slice without a word
        if path.name.lower().endswith(DICOM_FILE.endings) and path.name not in names and path.name[0] != ".":
            raise ValueError(f"{path.name} is damaged or is not an image; replace it, or move it out of the folder")
    slices = [itk.read_header(file) for file in files]
    first = replace(slices[0], path=folder, slice_files=tuple(files))
    if len(slices) == 1:
        return first
    for each in slices:
        same_plane = np.allclose(each.affine[:3, :2], first.affine[:3, :2], atol=1e-3)
        if each.shape != (*first.shape[:2], 1) or each.channels != first.channels or not same_plane:
            raise ValueError(f"{each.path.name} and {files[0].name} are not single slices of one size and orientation")
    affine = first.affine.copy()
    affine[:3, 2] = _step(np.array([each.affine[:3, 3] for each in slices]))
    return replace(first, shape=(*first.shape[:2], len(slices)), affine=affine)


def read_voxels(header: Header, label: bool) -> np.ndarray:
    # Slice by slice, since each has its own rescale slope, and ITK's series reader casts all to the first one's dtype.
    slices = [sitk.GetArrayFromImage(itk.read_image(file)) for file in header.slice_files]
    return np.concatenate(slices).reshape(*header.shape[::-1], -1).T


def _step(positions: np.ndarray) -> np.ndarray:
    """The vector from one slice to the next. With a tilted gantry it is not normal to them, which ITK would assume."""
    step = (positions[-1] - positions[0]) / (len(positions) - 1)
    errors = np.linalg.norm(positions - positions[0] - np.outer(range(len(positions)), step), axis=1)
    if errors.max() >= _TOLERANCE * np.linalg.norm(step):
        gaps = np.linalg.norm(np.diff(positions, axis=0), axis=1)
        raise ValueError(
            f"its slices lie from {gaps.min():.4g} to {gaps.max():.4g} mm apart, but they must be evenly spaced; "
            "look for missing or repeated slices"
        )
    return step
