"""NRRD, MetaImage and some DICOM files, through SimpleITK."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
import SimpleITK as sitk

from fastcore.cli.scans.header import LPS_TO_RAS, Header, Layer, Segment, check_file_size, split_shape
from fastcore.cli.scans.units import in_units, millimetres, unit_name
from fastcore.cli.scans.values import as_whole_numbers

_NRRD = (".nrrd", ".nhdr")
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
    header = Header(path, shape, channels, LPS_TO_RAS @ affine)
    if path.suffix.lower() not in (*_NRRD, *_META_IMAGE):
        return header
    # ITK does not tell whether a file has a position, and passes over NRRD's `space units`.
    text, keys = _start(path), {key: reader.GetMetaData(key) for key in reader.GetMetaDataKeys()}
    positioned = bool(re.search(r"(?m)^(space ?directions:|(TransformMatrix|Offset|Origin|Position) *=)", text))
    units = [keys.get(f"NRRD_units[{axis}]", keys.get("ITK_VoxelUnits")) for axis in range(axes)]
    if field := re.search(r"(?mi)^space ?units:(.*)$", text):
        units = re.findall('"(.*?)"', field[1])[:3]
    segments = _segments(keys, channels)
    cropped = bool(segments) or path.name.lower().endswith(".seg.nrrd")  # by 3D Slicer, to its contents
    header = replace(header, positioned=positioned, cropped=cropped and positioned, segments=segments)
    return in_units(header, [millimetres(unit) for unit in units])


def read_voxels(header: Header, label: bool) -> np.ndarray:
    image = _read_image(header.path)
    voxels = sitk.GetArrayFromImage(image).reshape(-1, *header.shape[::-1], image.GetNumberOfComponentsPerPixel())
    return voxels.transpose(0, 4, 3, 2, 1).reshape(-1, *header.shape)


def read_layers(header: Header) -> Iterator[Layer]:
    for number, values in enumerate(read_voxels(header, label=True)):
        yield Layer(number, (...,), as_whole_numbers(values, header.path))


def read_array(path: Path) -> np.ndarray:
    """A DICOM file's frames: (frames, rows, columns), and perhaps colours."""
    return sitk.GetArrayFromImage(_read_image(path))


def write(path: Path, values: np.ndarray, like: Header) -> None:
    source = _information(like.path)
    stored_axes = source.GetDimension()
    axes = min(stored_axes, 3)
    image = sitk.GetImageFromArray(values.T[0] if axes == 2 else values.T, isVector=False)
    image.SetSpacing(source.GetSpacing()[:axes])
    image.SetOrigin(source.GetOrigin()[:axes])
    image.SetDirection(np.reshape(source.GetDirection(), (stored_axes, stored_axes))[:axes, :axes].ravel().tolist())
    # The numbers are the image's own, since ITK ignores units, so the unit must be named for the programs that do not.
    scales = [] if like.former_affine is None else _scales(like)[:axes]
    if scales and path.suffix.lower() in _META_IMAGE:
        image.SetMetaData("ITK_VoxelUnits", unit_name(scales[0]))
    sitk.WriteImage(image, as_text(path), useCompression=True, compressionLevel=1)
    if scales and path.suffix.lower() in _NRRD:
        field = "\nspace units: " + " ".join(f'"{unit_name(scale)}"' for scale in scales) + "\nencoding:"
        path.write_bytes(path.read_bytes().replace(b"\nencoding:", field.encode(), 1))


def _read_image(path: Path) -> sitk.Image:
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
    elif path.suffix.lower() not in _NRRD:  # a slice can have any name, even another format's
        reader.SetImageIO("GDCMImageIO")
    return reader


def _information(path: Path) -> sitk.ImageFileReader:
    reader = _reader(path)
    reader.ReadImageInformation()
    return reader


def _may_be_compressed(path: Path) -> bool:
    """ITK does not tell, and it fills all the memory that a header claims before it finds the file too short."""
    return not re.search(r"(?mi)^(encoding: *raw|CompressedData *= *False)\s*$", _start(path))


def _start(path: Path) -> str:
    with path.open("rb") as file:
        return file.read(2**16).decode(errors="replace")


def _scales(header: Header) -> list[float]:
    """The millimetres in the file's unit, along each axis of space."""
    assert header.former_affine is not None
    return (np.abs(header.affine[:3, :3]).sum(1) / np.abs(header.former_affine[:3, :3]).sum(1)).tolist()


def _segments(keys: dict[str, str], layers: int) -> tuple[Segment, ...]:
    """3D Slicer's. Before version 4.11 each had a layer of its own, and neither key."""
    found: list[tuple[str, int, int]] = []
    while (name := keys.get(f"Segment{(index := len(found))}_Name")) is not None:
        layer = int(keys.get(f"Segment{index}_Layer", index if layers > 1 else 0))
        found.append((name, layer, int(keys.get(f"Segment{index}_LabelValue", 1 if layers > 1 else index + 1))))
    # Each layer counts from 1 again. The segments are then numbered in order, as Slicer's own export does.
    is_distinct = len({stored for *_, stored in found}) == len(found)
    return tuple(Segment(*each, each[2] if is_distinct else index + 1) for index, each in enumerate(found))


def _data_file(path: Path) -> Path | None:
    """The file with the raw or deflated voxels, if it is the header's own or has the usual name beside it."""
    if path.suffix.lower() in (".nrrd", ".mha"):
        return path
    endings = (".raw", ".zraw", ".raw.gz") if path.suffix.lower() in (".nhdr", ".mhd") else ()
    return next((each for each in map(path.with_suffix, endings) if each.is_file()), None)
