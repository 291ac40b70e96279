"""NRRD, MetaImage and single DICOM files, through SimpleITK."""

from __future__ import annotations

import math
import re
from pathlib import Path

import numpy as np
import SimpleITK as sitk

from fastcore.cli.scans.header import Header, check_file_size, split_shape

_LPS_TO_RAS = np.diag([-1.0, -1.0, 1.0, 1.0])
_META_IMAGE = (".mha", ".mhd")

# Its warnings go straight to the terminal, and what they say of a file is checked here.
sitk.ProcessObject.SetGlobalWarningDisplay(False)


def read_header(path: Path) -> Header:
    reader = _information(path)
    shape, channels = split_shape(reader.GetSize())
    channels *= reader.GetNumberOfComponents()
    if data := _data_file(path):
        check_file_size(data, math.prod(shape) * channels, _may_be_compressed(path))
    stored_axes = reader.GetDimension()
    axes, affine = min(stored_axes, 3), np.eye(4)
    steps = np.reshape(reader.GetDirection(), (stored_axes, stored_axes)) * reader.GetSpacing()
    affine[:axes, :axes], affine[:axes, 3] = steps[:axes, :axes], reader.GetOrigin()[:axes]
    return Header(path, shape, channels, _LPS_TO_RAS @ affine)


def read_voxels(header: Header, label: bool) -> np.ndarray:
    image = read_image(header.path)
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
    sitk.WriteImage(image, as_text(path), useCompression=True, compressionLevel=1)


def read_image(path: Path) -> sitk.Image:
    try:
        return _reader(path).Execute()
    except RuntimeError as error:
        if "allocate memory" in str(error) or "bad_alloc" in str(error):
            raise MemoryError(f"while reading {path}") from None
        if path.suffix.lower() in _META_IMAGE:  # ITK gives as the reason whichever system call failed last
            raise ValueError("its voxels are missing, cut short or damaged") from None
        raise


def as_text(path: Path) -> str:
    """SimpleITK aborts the process if it is given a name with bytes that are not text."""
    if re.search("[\ud800-\udfff]", str(path)):
        raise ValueError("its path is not valid UTF-8, which SimpleITK needs; rename it")
    return str(path)


def _reader(path: Path) -> sitk.ImageFileReader:
    reader = sitk.ImageFileReader()
    reader.SetFileName(as_text(path))
    if path.suffix.lower() in _META_IMAGE:  # ITK knows these endings only in lower case
        reader.SetImageIO("MetaImageIO")
    return reader


def _information(path: Path) -> sitk.ImageFileReader:
    reader = _reader(path)
    reader.ReadImageInformation()
    return reader


def _may_be_compressed(path: Path) -> bool:
    """ITK does not tell, and it fills all the memory that a header claims before it finds the file too short."""
    with path.open("rb") as file:
        start = file.read(2**16)
    return not re.search(rb"(?mi)^(encoding: *raw|CompressedData *= *False)\s*$", start)


def _data_file(path: Path) -> Path | None:
    """The file with the raw or deflated voxels, if it is the header's own or has the usual name beside it."""
    if path.suffix.lower() in (".nrrd", ".mha"):
        return path
    endings = (".raw", ".zraw", ".raw.gz") if path.suffix.lower() in (".nhdr", ".mhd") else ()
    return next((each for each in map(path.with_suffix, endings) if each.is_file()), None)
