"""Reads the voxels of a 3-D NIfTI file. SimpleITK still says where they lie."""

from __future__ import annotations

import gzip
import os
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fastcore._nifti import read_stored
from fastcore._targets.target import Reporter, Unsupported
from fastcore._targets.torchio.voxels import Step, contiguous

_HEADER_BYTES = 348
_DTYPES = ("u1", "i1", "u2", "i2", "u4", "i4", "i8", "f4", "f8")
_MOST_HEADERS = 8192

# SimpleITK takes milliseconds over a header, which is half its time for a small scan.
_affines: dict[bytes, np.ndarray] = {}


def _affine(path: str, header: bytes) -> np.ndarray:
    from torchio.data.io import get_ras_affine_from_sitk, get_reader

    if (affine := _affines.get(header)) is None:
        reader = get_reader(path, read=False)
        reader.SetImageIO("NiftiImageIO")
        reader.ReadImageInformation()
        if reader.GetDimension() != 3 or reader.GetNumberOfComponents() != 1 or min(reader.GetSpacing()) <= 0:
            raise Unsupported("a file of vectors, or with a negative spacing")
        affine = get_ras_affine_from_sitk(reader)
        if len(_affines) < _MOST_HEADERS:
            _affines[header] = affine
    return affine.copy()


class Read(Step):
    def name(self, /, path: Any) -> str | None:
        return self.title if str(path).endswith((".nii", ".nii.gz")) and os.path.isfile(path) else None

    def run(self, reporter: Reporter, /, path: Any) -> tuple[Tensor, np.ndarray]:
        from nibabel.nifti1 import Nifti1Header
        from torchio.data.io import check_uint_to_int

        path = str(path)
        if path.endswith(".gz") and os.path.exists(path.removesuffix(".gz")):
            raise Unsupported("an uncompressed file of the same name, whose voxels SimpleITK may read")
        with gzip.open(path) if path.endswith(".gz") else open(path, "rb") as file:
            block = file.read(_HEADER_BYTES)
        header = Nifti1Header(block, check=False)
        if header["magic"] != b"n+1" or header["dim"][0] != 3 or header["dim"][1:4].min() < 2:
            raise Unsupported("a file that is not a 3-D NIfTI-1 volume")
        dtype, offset = header.get_data_dtype(), header.get_data_offset()
        if dtype.str[1:] not in _DTYPES or offset < _HEADER_BYTES:
            raise Unsupported(f"voxels of {dtype} at byte {offset}")
        slope, intercept = (
            np.nan_to_num(float(header[name]), posinf=0, neginf=0) for name in ("scl_slope", "scl_inter")
        )
        is_scaled = slope not in (0, 1) or intercept != 0
        if is_scaled and (abs(slope) < 1e-12 or dtype.itemsize > 2 or abs(slope - 1) + abs(intercept) < 1e-12):
            raise Unsupported(f"a scaling of {dtype} by {slope:g} and {intercept:g}")
        affine = _affine(path, block)
        voxels = check_uint_to_int(read_stored(path, offset, dtype, header.get_data_shape()))
        if dtype.kind == "f" and not np.isfinite([voxels.min(), voxels.max()]).all():
            raise Unsupported("voxels that are not finite, which SimpleITK may replace")
        data = contiguous(torch.from_numpy(voxels)[None])  # as TorchIO would next, more slowly
        return (data.double().mul_(slope).add_(intercept).float() if is_scaled else data), affine


READ = Read("torchio.data.io:_read_sitk", title="read_image")
