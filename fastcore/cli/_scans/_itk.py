"""NRRD, MetaImage and single DICOM files, through SimpleITK."""

from __future__ import annotations

import math
from pathlib import Path

import numpy as np
import SimpleITK as sitk

from fastcore.cli._scans._header import Header, check_file_size, split_shape

_LPS_TO_RAS = np.diag([-1.0, -1.0, 1.0, 1.0])

# Its warnings go straight to the terminal, and what they say of a file is checked here.
sitk.ProcessObject.SetGlobalWarningDisplay(False)


def read_header(path: Path) -> Header:
    reader = _information(path)
    shape, channels = split_shape(reader.GetSize())
    channels *= reader.GetNumberOfComponents()
    if data := _data_file(path):
        check_file_size(data, math.prod(shape) * channels, compressed=True)
    stored_axes = reader.GetDimension()
    axes, affine = min(stored_axes, 3), np.eye(4)
    steps = np.reshape(reader.GetDirection(), (stored_axes, stored_axes)) * reader.GetSpacing()
    affine[:axes, :axes], affine[:axes, 3] = steps[:axes, :axes], reader.GetOrigin()[:axes]
    return Header(path, shape, channels, _LPS_TO_RAS @ affine)


def read_voxels(header: Header, label: bool) -> np.ndarray:
    image = sitk.ReadImage(str(header.path))
    voxels = sitk.GetArrayFromImage(image).reshape(-1, *header.shape[::-1], image.GetNumberOfComponentsPerPixel())
    return voxels.transpose(0, 4, 3, 2, 1).reshape(-1, *header.shape)


def write(path: Path, values: np.ndarray, like: Header) -> None:
    source = _information(like.path)
    stored_axes = source.GetDimension()
    axes = min(stored_axes, 3)
    image = sitk.GetImageFromArray(values.T[0] if axes == 2 else values.T, isVector=False)
    image.SetSpacing(source.GetSpacing()[:axes])
    image.SetOrigin(source.GetOrigin()[:axes])
    image.SetDirection(np.reshape(source.GetDirection(), (stored_axes, stored_axes))[:axes, :axes].ravel().tolist())
    sitk.WriteImage(image, str(path), useCompression=True, compressionLevel=1)


def _information(path: Path) -> sitk.ImageFileReader:
    reader = sitk.ImageFileReader()
    reader.SetFileName(str(path))
    reader.ReadImageInformation()
    return reader


def _data_file(path: Path) -> Path | None:
    """The file with the raw or deflated voxels, if it is the header's own or has the usual name beside it."""
    if path.suffix.lower() in (".nrrd", ".mha"):
        return path
    endings = (".raw", ".zraw", ".raw.gz") if path.suffix.lower() in (".nhdr", ".mhd") else ()
    return next((each for each in map(path.with_suffix, endings) if each.is_file()), None)
