"""Reads DICOM images into a volume. ITK decodes the kinds of file that have traps, such as colour or compression."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from pydicom import uid

from fastcore.cli.scans import itk
from fastcore.cli.scans.dicom import segmentation, stacking
from fastcore.cli.scans.dicom.files import SEGMENTATION, File, read_file, read_series
from fastcore.cli.scans.dicom.frames import Frame, check_orientation, declared_spacing, frames_of, is_mosaic
from fastcore.cli.scans.dicom.pixels import stored_frames
from fastcore.cli.scans.header import Header
from fastcore.cli.scans.reading import library_message

_PLAIN_CLASSES = (uid.CTImageStorage, uid.MRImageStorage, uid.PositronEmissionTomographyImageStorage)
_PLAIN_SYNTAXES = (uid.ImplicitVRLittleEndian, uid.ExplicitVRLittleEndian)
_INTEGERS = (np.uint8, np.uint16, np.uint32, np.int8, np.int16, np.int32)


def read_header(path: Path) -> Header:
    """Its `source` has each volume's frames, or is the path of a lone file that ITK reads whole."""
    files = read_series(path) if path.is_dir() else [file for file in [read_file(path)] if file]
    if not files:
        raise ValueError("it holds no image; convert a structure set to a DICOM SEG or a label map")
    by_file = [frames_of(file) for file in files]
    frames = [frame for each in by_file for frame in each]
    if frames and files[0].kind == SEGMENTATION:
        if stacking.in_one_plane(frames) != frames:
            raise ValueError("its frames are not of one orientation")
        return segmentation.read_header(path, frames)
    if len(files) == 1 and files[0].kind != SEGMENTATION and not (frames and _has_own_frames(frames[0])):
        return replace(_whole(files[0]), path=path, unit=1.0, source=files[0].path)
    if unplaced := [file.path.name for file, each in zip(files, by_file, strict=True) if not each]:
        raise ValueError(f"{unplaced[0]} does not say where its slices lie, so they cannot be stacked")
    return _stacked(path, stacking.in_one_plane(frames))


def read_voxels(header: Header, label: bool) -> np.ndarray:
    if isinstance(header.source, Path):
        return itk.read_voxels(replace(header, path=header.source), label)
    volumes: list[list[Frame]] = header.source
    places = defaultdict[File, dict[int, tuple[Frame, int, int]]](dict)  # by the frame's index, its volume and slice
    for volume, frames in enumerate(volumes):
        for z, frame in enumerate(frames):
            places[frame.file][frame.index] = frame, volume, z
    frames = [frame for each in volumes for frame in each]
    # ITK's files come first, since only their values tell their dtype.
    by_itk = _map_files(lambda file: itk.read_array(file.path), [each.file for each in frames if not _is_plain(each)])
    dtype = np.result_type(*{by_itk[each.file].dtype if each.file in by_itk else _dtype_of(each) for each in frames})
    shape = (len(volumes), len(volumes[0]), *header.shape[1::-1], header.channels // len(volumes))
    voxels = np.empty(shape, np.float32 if dtype.kind == "f" and not label else dtype)

    def fill(file: File) -> None:
        rescaled = by_itk.pop(file, None)
        for index, values in enumerate(_frames(file, header) if rescaled is None else rescaled):
            if index in places[file]:
                frame, volume, z = places[file][index]
                if rescaled is None:
                    _rescale(values, frame, voxels[volume, z, :, :, 0])
                else:
                    voxels[volume, z] = values.reshape(shape[2:])

    _map_files(fill, places)
    if header.slices is not None:
        voxels = _resampled(voxels, header.slice_indices(), label)
    return voxels.transpose(0, 4, 3, 2, 1).reshape(-1, *header.shape)


def _map_files(decode: Callable[[File], Any], files: Iterable[File]) -> dict[File, Any]:
    def named(file: File) -> tuple[File, Any]:
        try:
            return file, decode(file)
        except (RuntimeError, ValueError) as error:
            raise ValueError(f"{file.path.name} cannot be decoded: {library_message(error)}") from None

    with ThreadPoolExecutor(min(8, torch.get_num_threads()), "fastcore-dicom") as pool:
        return dict(pool.map(named, dict.fromkeys(files)))


def _whole(file: File) -> Header:
    """ITK passes over an enhanced file's spacing unless its frames also have positions."""
    try:
        header, spacing = itk.read_header(file.path), declared_spacing(file)
    except RuntimeError:
        check_orientation(file)
        raise
    if not all(header.spacing):
        check_orientation(file)
    if not spacing or np.allclose(spacing, header.spacing):
        return header
    return replace(header, affine=header.affine * [*np.divide(spacing, header.spacing), 1], former_affine=header.affine)


def _stacked(path: Path, frames: list[Frame]) -> Header:
    slices, places = stacking.slices_of(frames)
    volumes = stacking.volumes_of(frames, places)
    first, count, is_even = volumes[0][0], len(slices), len(slices) == 1 or stacking.is_even(slices)
    if count == 1:
        step = stacking.normal(first) * next((each for each in stacking.declared_steps(first) if each), 1)
    else:
        step, count = (stacking.mean_step(slices), count) if is_even else stacking.even_grid(slices, frames)
    affine, colours = stacking.affine_of(first, slices[0], step), first.file.get("SamplesPerPixel", 1)
    if not _has_own_frames(first):  # ITK makes rounded directions perpendicular again, and knows of palettes
        single = itk.read_header(first.file.path)
        colours = single.channels
        # For some classes of file, such as a cone-beam CT's X-ray slices, it passes over the spacing.
        if not first.file.get("PixelSpacing") or np.allclose(single.spacing[:2], first.plane[:5:-1], 1e-3, 0):
            affine[:3, :2] = single.affine[:3, :2]
    upright = affine.copy()  # ITK reads a tilted series as if it were not, and labels are drawn on that
    upright[:3, 2] = stacking.normal(first) * np.linalg.norm(step)
    header = Header(path, (*first.size, count), len(volumes) * colours, affine, other_affine=upright, source=volumes)
    return header if is_even else replace(header, slices=slices)


def _has_own_frames(frame: Frame) -> bool:
    """Whether it comes from a file whose frames ITK would misplace."""
    return bool(frame.groups) or is_mosaic(frame.file)


def _is_plain(frame: Frame) -> bool:
    """Whether pydicom's values need only their slope and intercept."""
    file, shades = frame.file, frame.file.get("PhotometricInterpretation")
    if _has_own_frames(frame):
        return shades in ("MONOCHROME1", "MONOCHROME2")
    is_usual = file.get("SOPClassUID") in _PLAIN_CLASSES and file.syntax in _PLAIN_SYNTAXES
    return is_usual and shades == "MONOCHROME2" and file.get("HighBit", 0) + 1 == file.get("BitsStored")


def _frames(file: File, header: Header) -> Iterable[np.ndarray]:
    if not is_mosaic(file):
        return stored_frames(file)
    (whole,), (columns, rows) = stored_frames(file), header.shape[:2]
    side = len(whole) // rows
    return (
        whole[: side * rows, : side * columns].reshape(side, rows, side, -1).swapaxes(1, 2).reshape(-1, rows, columns)
    )


def _stored_range(file: File) -> tuple[int, int]:
    bits = file.get("BitsStored")
    return (-(2 ** (bits - 1)), 2 ** (bits - 1) - 1) if file.get("PixelRepresentation") else (0, 2**bits - 1)


def _dtype_of(frame: Frame) -> np.dtype:
    """ITK's choice, on which the checksums of stored runs rest: the narrowest that holds all that could be stored."""
    if frame.file.pixel_keyword != "PixelData" or not (frame.slope.is_integer() and frame.intercept.is_integer()):
        return np.dtype(np.float64)
    return _holding(*sorted(end * frame.slope + frame.intercept for end in _stored_range(frame.file)))


@functools.lru_cache
def _holding(low: float, high: float) -> np.dtype:
    return np.dtype(next((k for k in _INTEGERS if np.iinfo(k).min <= low and high <= np.iinfo(k).max), np.float64))


def _rescale(values: np.ndarray, frame: Frame, out: np.ndarray) -> None:
    if frame.file.get("PhotometricInterpretation") == "MONOCHROME1":  # the lowest value is white
        values = sum(_stored_range(frame.file)) - values
    if out.dtype.kind != "f" and frame.slope == 1:
        np.add(values, np.int64(frame.intercept), out=out, dtype=out.dtype, casting="unsafe")
    else:
        np.add(values * frame.slope, frame.intercept, out=out, casting="unsafe")


def _resampled(voxels: np.ndarray, indices: np.ndarray, label: bool) -> np.ndarray:
    """At fractional indices along the second axis: linearly, or for a label from the nearest slice."""
    if label:
        return voxels[:, np.rint(indices).astype(int)]
    result = np.empty((len(voxels), len(indices), *voxels.shape[2:]), np.float32)
    for z, index in enumerate(indices.tolist()):
        below = min(int(index), voxels.shape[1] - 2)
        result[:, z] = voxels[:, below] * (below + 1 - index) + voxels[:, below + 1] * (index - below)
    return result
