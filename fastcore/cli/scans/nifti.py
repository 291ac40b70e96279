"""NIfTI-1 and NIfTI-2. nibabel interprets the header, and isal inflates and deflates."""

from __future__ import annotations

import math
import warnings
from dataclasses import replace
from pathlib import Path
from typing import Any

import nibabel
import numpy as np
from isal import igzip
from numpy.lib.recfunctions import structured_to_unstructured

from fastcore._nifti import read_stored
from fastcore.cli.scans.formats import NIFTI, format_of
from fastcore.cli.scans.header import Header, check_file_size, split_shape

_MILLIMETRES = {1: 1000.0, 2: 1.0, 3: 0.001}  # by the code of the header's unit
_QUATERNION = ("quatern_b", "quatern_c", "quatern_d")
_GEOMETRY = (
    *("pixdim", "xyzt_units", "qform_code", "sform_code", "srow_x", "srow_y", "srow_z"),
    *(*_QUATERNION, "qoffset_x", "qoffset_y", "qoffset_z"),
)


def read_header(path: Path) -> Header:
    stored = stored_header(path)
    shape, channels = split_shape(stored.get_data_shape())
    dtype = stored.get_data_dtype()
    check_file_size(path, _data_offset(stored) + math.prod(shape) * channels * dtype.itemsize, _is_gzip(path))
    colours = len(dtype.names or "1")
    return placed(Header(path, shape, channels * colours, np.eye(4), alpha=(channels, colours) == (1, 4)), stored)


def placed(header: Header, stored: Any) -> Header:
    """`header` with the geometry of a NIfTI header. The sform counts, unless its spacing is not that of `pixdim`."""
    unit = _MILLIMETRES.get(int(stored["xyzt_units"]) % 8)
    affine, former = stored.get_best_affine(), None
    other = stored.get_qform() if stored["sform_code"] and stored["qform_code"] else None
    axes = 3 if header.shape[2] > 1 else 2
    spacing, pixdim = nibabel.affines.voxel_sizes(affine)[:axes], stored["pixdim"][1 : axes + 1]
    if spacing.all() and not np.allclose(spacing, pixdim, rtol=1e-3, atol=0):
        # MONAI and ITK both believe pixdim then. ITK may still take the sform's directions.
        former, rescaled = affine, affine * [*pixdim / spacing, 1, 1][:4]
        affine, other = (rescaled, None) if other is None else (other, rescaled)
    for each in (affine, other, former):
        if each is not None:
            each[:3] *= unit or 1.0
    if other is not None and not (np.isfinite(other).all() and np.linalg.det(other)):
        other = None
    positioned = bool(stored["sform_code"] or stored["qform_code"])
    return replace(header, affine=affine, positioned=positioned, unit=unit, other_affine=other, former_affine=former)


def read_voxels(header: Header, label: bool) -> np.ndarray:
    stored = stored_header(header.path)
    shape = (*header.shape, split_shape(stored.get_data_shape())[1])
    voxels = read_stored(header.path, _data_offset(stored), stored.get_data_dtype(), shape)
    if voxels.dtype.names:
        return np.moveaxis(structured_to_unstructured(voxels).reshape(*header.shape, -1), -1, 0)
    slope, intercept = stored.get_slope_inter()
    if slope is not None and (slope, intercept) != (1, 0):  # in float32 where it can be: half of nibabel's memory
        voxels = voxels * np.result_type(voxels.dtype, np.float32).type(slope)
        voxels += intercept
    return np.moveaxis(voxels, -1, 0)


def write(path: Path, values: np.ndarray, like: Header) -> None:
    if format_of(like.path) is NIFTI:
        source = stored_header(like.path)
        stored = type(source)()
        stored.set_data_shape(values.shape[: len(source.get_data_shape())])
        for field in _GEOMETRY:  # both forms as they are, since programs differ in which one they believe
            stored[field] = source[field]
    else:
        stored = nibabel.Nifti1Image(values, like.affine, dtype=values.dtype).header
        stored.set_qform(like.affine, "scanner")
        stored.set_sform(like.affine, "scanner")
        stored.set_xyzt_units("mm")
        if _has_lost_shear(stored, like):
            stored["qform_code"] = 0
            warnings.warn(
                "results for tilted scans keep the tilt in their sform and have no qform, which cannot hold it; "
                "ITK refuses such files, and would misplace them otherwise",
                stacklevel=1,
            )
    stored.set_data_dtype(values.dtype)
    stored.set_slope_inter(1, 0)
    stored.set_data_offset(stored.single_vox_offset)
    with igzip.IGzipFile(path, "wb", mtime=0) if _is_gzip(path) else path.open("wb") as file:
        stored.write_to(file)
        file.write(values.ravel("F").view(np.uint8).data)


def _has_lost_shear(stored: Any, like: Header) -> bool:
    """Whether the qform would put some voxel in the place of another."""
    errors = np.linalg.solve(like.affine, stored.get_qform())[:3, :3] - np.eye(3)
    return bool((np.abs(errors) @ np.subtract(like.shape, 1)).max() > 0.5)


def _is_gzip(path: Path) -> bool:
    return path.name.lower().endswith(".gz")


def stored_header(path: Path) -> Any:
    with nibabel.openers.ImageOpener(str(path)) as file:
        block = file.read(nibabel.Nifti2Header.sizeof_hdr)
    kind = next((each for each in (nibabel.Nifti1Header, nibabel.Nifti2Header) if each.may_contain_header(block)), None)
    if kind is None:
        raise ValueError("it does not start with a NIfTI header")
    stored = kind(block[: kind.sizeof_hdr], check=False)
    if stored["sform_code"]:  # nibabel would make a missing pixdim 1, which would then overrule the sform
        pixdim = stored["pixdim"][1:4]
        np.copyto(pixdim, nibabel.affines.voxel_sizes(stored.get_sform()), where=pixdim == 0)
    stored.check_fix(logger=_Silent())
    if (norm := math.hypot(*(stored[field] for field in _QUATERNION))) > 1:  # from rounding, but nibabel would raise
        for field in _QUATERNION:
            stored[field] /= norm
    return stored


def _data_offset(stored: Any) -> int:
    return max(stored.get_data_offset(), stored.single_vox_offset)


class _Silent:
    """In place of nibabel's logger, which would print each repair, and each error before it is raised."""

    def log(self, level: int, message: str) -> None:
        pass
