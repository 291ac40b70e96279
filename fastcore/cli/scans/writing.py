"""Writes a label map whole or not at all."""

from __future__ import annotations

import os
import tempfile
from contextlib import suppress
from pathlib import Path

import numpy as np

from fastcore._atomic import atomic_write
from fastcore.cli.common.errors import UserError
from fastcore.cli.scans.formats import NIFTI, format_of, split_ending
from fastcore.cli.scans.header import Header
from fastcore.cli.scans.reading import library_message, read_label


def write_label(path: Path, values: np.ndarray, like: Header) -> None:
    """Write a label map with the grid, orientation and affine of its image.

    Args:
        path: where to write. It must end in `label_ending(like.path)`.
        values: integers of shape (x, y, z).
        like: the image's header. Its file must still exist.
    """
    if values.shape != like.shape:
        raise ValueError(f"the label map has shape {values.shape}, but {like.path} has shape {like.shape}")
    stem, ending = split_ending(path.name)
    try:
        # A header such as .mhd names the file with its voxels, so both are written under their own names.
        with tempfile.TemporaryDirectory(prefix=".partial-", dir=path.parent) as folder:
            draft = Path(folder, stem + ending.lower())  # ITK knows its endings only in lower case
            format_of(draft).module.write(draft, values, like)
            written = sorted(Path(folder).iterdir(), key=lambda each: each == draft)
            if format_of(draft) is not NIFTI:  # which Python writes, and so raises
                _check_whole(written, values)
            for each in written:
                with atomic_write(path if each == draft else path.with_name(each.name)) as partial:
                    each.replace(partial)
    except (OSError, RuntimeError, ValueError) as error:
        raise UserError(f"cannot write {path}: {library_message(error)}") from None


def _check_whole(written: list[Path], values: np.ndarray) -> None:
    """ITK and Pillow do not always report a full disk. The last of the files is the one that a reader opens."""
    for each in written:  # readers do not miss a trailer, but a file that was cut short cannot grow
        with each.open("ab") as file:
            size = file.tell()
            file.write(b"\0")
        os.truncate(each, size)
    with suppress(UserError):  # in case that some room has been freed meanwhile
        if np.array_equal(read_label(written[-1]).voxels[0], values):
            return
    raise ValueError("it does not read back as it was written; check that the disk has room")
