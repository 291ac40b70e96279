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
from fastcore.cli.scans.alignment import align, check_alignment
from fastcore.cli.scans.formats import format_of
from fastcore.cli.scans.header import MAX_CHANNELS, MAX_VALUES, Header, Scan, describe_shape
from fastcore.cli.scans.values import as_whole_numbers


def read_header(paths: Path | Sequence[Path], channels: int | None = None) -> Header:
    """The header that `read_image` would return, without reading any voxels. It serves for a label too."""
    return _joined(_file_headers(paths, channels))


def read_image(paths: Path | Sequence[Path], channels: int | None = None) -> Scan:
    """Read an image.

    Args:
        paths: a file or a DICOM series' folder, or several whose channels are joined on the first one's grid.
        channels: how many channels the caller expects. A picture's alpha channel is kept only if it is needed to reach
            that number. The caller checks the result.

    Returns:
        Finite voxels of shape (channels, x, y, z), in the stored dtype. Scaled values and float64 become float32.
    """
    headers = _file_headers(paths, channels)
    joined, parts = _joined(headers), list[np.ndarray]()
    for header in headers:
        voxels = _read_voxels(header, label=False)
        parts.append(align(Scan(header, voxels), joined).voxels if parts else voxels)
    return Scan(joined, np.concatenate(parts) if len(parts) > 1 else parts[0])


def read_label(path: Path, like: Header | None = None) -> Scan:
    """Read a label map.

    Args:
        path: a file or a DICOM series' folder.
        like: the header of its image, to `align` it with.

    Returns:
        The file's own values, of shape (1, x, y, z), in the first of uint8, int16, int32 and int64 that holds them.
    """
    header = read_header(path)
    if format_of(path).picture and not format_of(path).writable:
        raise UserError(f"{path} is a JPEG, whose compression changes a label's values; save labels as PNG")
    if like is not None:
        check_alignment(header, like)
    voxels = _read_voxels(header, label=True)
    if any((channel != voxels[0]).any() for channel in voxels[1:]):
        problem = "is in colour" if format_of(path).picture else f"has {len(voxels)} channels"
        raise UserError(f"{path} {problem}, but a label needs one value per voxel")
    scan = Scan(replace(header, channels=1), as_whole_numbers(voxels[:1], path))
    return scan if like is None else align(scan, like)


def library_message(error: Exception) -> str:
    """A library's error as one line, less the place in its source code that ITK starts with."""
    text = error.strerror if isinstance(error, OSError) and error.strerror else str(error)
    text = re.sub(r"(?s)^Exception thrown in SimpleITK.*?\n(.*?ERROR: (\w+\(\w+\): )?)?", "", text, count=1)
    return " ".join(text.split()) or type(error).__name__


@contextmanager
def _reporting(path: Path) -> Iterator[None]:
    try:
        yield
    except (UserError, MemoryError, ImportError):
        raise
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
    return replace(header, affine=affine)


def _joined(headers: list[Header]) -> Header:
    for other in headers[1:]:
        check_alignment(other, headers[0])
    header = replace(headers[0], channels=sum(each.channels for each in headers))
    if header.channels > MAX_CHANNELS or header.channels * math.prod(header.shape) > MAX_VALUES:
        raise UserError(
            f"{header.path} has shape {describe_shape(header.shape)} and {header.channels} channel(s), but the limits "
            f"are {MAX_VALUES:,} values and {MAX_CHANNELS} channels; if its header is right, crop or split it"
        )
    return header


def _read_voxels(header: Header, label: bool) -> np.ndarray:
    with _reporting(header.path):
        voxels = format_of(header.path).module.read_voxels(header, label)[: header.channels]
    if voxels.dtype.kind not in "buif":
        raise UserError(f"{header.path} holds {voxels.dtype} values; expected real numbers")
    dtype = np.dtype(np.uint8) if voxels.dtype == bool else voxels.dtype.newbyteorder("=")
    with np.errstate(over="ignore"):
        voxels = voxels.astype(np.float32 if dtype.kind == "f" and not label else dtype, copy=False)
    if dtype.kind == "f" and not np.isfinite([voxels.min(), voxels.max()]).all():
        raise UserError(f"{header.path} contains NaN or infinite values")
    return voxels
