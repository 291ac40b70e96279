"""Reads images and labels in any format, and checks what no format's library does."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np

from fastcore.cli.common.errors import UserError
from fastcore.cli.scans.alignment import align, check_alignment, turned
from fastcore.cli.scans.formats import DICOM_FILE, DICOM_SERIES, format_of
from fastcore.cli.scans.header import MAX_CHANNELS, MAX_VALUES, Header, Scan, describe_shape
from fastcore.cli.scans.labels import Labels
from fastcore.cli.scans.segments import label_map
from fastcore.cli.scans.values import as_whole_numbers


def read_header(paths: Path | Sequence[Path], channels: int | None = None) -> Header:
    """The header that `read_image` would return, without reading any voxels. It serves for a label too."""
    return _joined(_file_headers(paths, channels))


def read_image(paths: Path | Sequence[Path] | Header, channels: int | None = None) -> Scan:
    """Read an image.

    Args:
        paths: a file or a DICOM series' folder, or several whose channels are joined on the first one's grid. Or
            what `read_header` has returned for them.
        channels: how many channels the caller expects. A picture's alpha channel is kept only if it is needed to reach
            that number. The caller checks the result.

    Returns:
        Finite voxels of shape (channels, x, y, z), in the stored dtype. Scaled values and float64 become float32.
    """
    joined, parts = paths if isinstance(paths, Header) else read_header(paths, channels), list[np.ndarray]()
    for header in joined.parts:
        if _is_dicom_segmentation(header):
            raise UserError(f"{header.path} is a DICOM segmentation, but an image is needed")
        voxels = _read_voxels(header, label=False)
        parts.append(align(Scan(header, voxels), joined).voxels if parts else voxels)
    return Scan(joined, np.concatenate(parts) if len(parts) > 1 else parts[0])


def read_label(
    path: Path | Header, like: Header | None = None, labels: Labels | None = None, by_index: bool = False
) -> Scan:
    """Read a label map.

    Args:
        path: a file or a DICOM series' folder, or what `read_header` has returned for it.
        like: the header of its image, to `align` it with.
        labels: the declared classes, whose values go to the segments of the same names.
        by_index: whether to ignore where its header says that it lies.

    Returns:
        The file's own values, of shape (1, x, y, z), in the first of uint8, int16, int32 and int64 that holds them.
    """
    header = path if isinstance(path, Header) else read_header(path)
    path = header.path
    if format_of(path).picture and not format_of(path).writable:
        raise UserError(f"{path} is a JPEG, whose compression changes a label's values; save labels as PNG")
    if like is not None:
        header = check_label(header, like, by_index)
    if header.segments:
        with _reporting(path):
            voxels = label_map(header, format_of(path).module.read_layers(header), labels)[None]
    else:
        voxels = _read_voxels(header, label=True)
    if any((channel != voxels[0]).any() for channel in voxels[1:]):
        problem = "is in colour" if format_of(path).picture else f"has {len(voxels)} channels"
        raise UserError(f"{path} {problem}, but a label needs one value per voxel")
    scan = Scan(replace(header, channels=1), as_whole_numbers(voxels[:1], path))
    return scan if like is None else align(scan, like, by_index)


def check_label(header: Header, like: Header, by_index: bool) -> Header:
    """The header to read a label by, if it can be aligned with `like`. The error names the flag if that would help."""
    if like.slices is not None and _is_dicom_segmentation(header):
        header = DICOM_FILE.module.on_slices_of(header, like)
    try:
        check_alignment(header, like, by_index)
    except UserError as error:
        if by_index or header.shape != like.shape or not (header.positioned and like.positioned):
            raise
        raise UserError(f"{error}; if its affine is only a placeholder, pass --match-by-index") from None
    return header


def library_message(error: Exception) -> str:
    """A library's error as one line, less the place in its source code that ITK starts with."""
    text = error.strerror if isinstance(error, OSError) and error.strerror else str(error)
    text = re.sub(r"(?s)^Exception thrown in SimpleITK.*?\n(.*?ERROR: (\w+\(\w+\): )?)?", "", text, count=1)
    return " ".join(text.split()) or type(error).__name__


@contextmanager
def _reporting(path: Path) -> Iterator[None]:
    try:
        yield
    except (UserError, MemoryError):
        raise
    except ImportError as error:  # the other cases may not need it
        raise UserError(f"{path} needs {error.name or error}; pip install it, or fastcore's train extra") from None
    except Exception as error:  # each library has its own ways to refuse a file
        raise UserError(f"{path} is not a readable {format_of(path).name}: {library_message(error)}") from None


def _file_headers(paths: Path | Sequence[Path], channels: int | None) -> list[Header]:
    headers = [_file_header(path) for path in ([paths] if isinstance(paths, Path) else paths)]
    if sum(header.channels for header in headers) == channels:
        return headers
    return [replace(header, channels=header.channels - header.alpha, alpha=False) for header in headers]


def _file_header(path: Path) -> Header:
    if not path.exists():
        raise UserError(f"{path} does not exist, but its case needs it")
    with _reporting(path):
        if not (path.is_file() or path.is_dir()):  # a pipe would never answer
            raise ValueError("it is not a regular file")
        header = format_of(path).module.read_header(path)
    affine = header.affine.copy()
    if header.shape[2] == 1 and not affine[:3, 2].any():  # writers of 2D files often leave the third axis out
        normal = np.cross(affine[:3, 0], affine[:3, 1])
        affine[:3, 2] = normal / (np.linalg.norm(normal) or 1)
    if not np.isfinite(affine).all() or np.linalg.matrix_rank(affine[:3, :3]) < 3:
        raise UserError(f"{path} has the affine {affine[:3].tolist()}, which spans no volume; correct its header")
    return _swapped(replace(header, affine=affine))


def _is_dicom_segmentation(header: Header) -> bool:
    return bool(header.segments) and format_of(header.path) in (DICOM_FILE, DICOM_SERIES)


def _swapped(header: Header) -> Header:
    """From a photo's header as it is stored to the upright one, or back."""
    if header.turn is None or header.turn[0, 0] == 0:
        return header
    affine = header.affine[np.ix_([1, 0, 2, 3], [1, 0, 2, 3])]
    return replace(header, shape=(*header.shape[1::-1], header.shape[2]), affine=affine)


def _joined(headers: list[Header]) -> Header:
    for other in headers[1:]:
        check_alignment(other, headers[0])
    header = replace(headers[0], channels=sum(each.channels for each in headers), parts=tuple(headers))
    if header.channels > MAX_CHANNELS or header.channels * math.prod(header.shape) > MAX_VALUES:
        raise UserError(
            f"{header.path} has shape {describe_shape(header.shape)} and {header.channels} channel(s), but the limits "
            f"are {MAX_VALUES:,} values and {MAX_CHANNELS} channels; if its header is right, crop or split it"
        )
    return header


def _read_voxels(header: Header, label: bool) -> np.ndarray:
    with _reporting(header.path):
        voxels = format_of(header.path).module.read_voxels(_swapped(header), label)[: header.channels]
    if header.turn is not None:
        voxels = turned(voxels, header.turn)
    if voxels.dtype.kind not in "buif":
        raise UserError(f"{header.path} holds {voxels.dtype} values; expected real numbers")
    dtype = np.dtype(np.uint8) if voxels.dtype == bool else voxels.dtype.newbyteorder("=")
    with np.errstate(over="ignore"):
        voxels = voxels.astype(np.float32 if dtype.kind == "f" and not label else dtype, copy=False)
    if dtype.kind == "f" and not np.isfinite([voxels.min(), voxels.max()]).all():
        voxels = _without_nan_background(voxels, header.path)
    return voxels


def _without_nan_background(voxels: np.ndarray, path: Path) -> np.ndarray:
    """SPM writes NaN outside a mask or a field of view, and so in half the corners or more. Other NaNs are faults."""
    is_nan = np.isnan(voxels)
    corners = is_nan.any(0)[np.ix_(*[[0, -1]] * 3)]
    if corners.mean() < 0.5 or is_nan.all((1, 2, 3)).any() or np.isinf(voxels).any():
        raise UserError(f"{path} contains NaN or infinite values, other than NaN as a background")
    return np.where(is_nan, 0, voxels)
