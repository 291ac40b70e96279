"""Writes files whole or not at all."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from fastcore.cli.common.errors import UserError
from fastcore.cli.scans.formats import format_of, split_ending
from fastcore.cli.scans.header import Header
from fastcore.cli.scans.reading import library_message


def make_folder(folder: Path) -> None:
    """Create a folder for results, and check that it can be written before any work is done."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise UserError(f"cannot write to the folder {folder}: {error.strerror}") from None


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
    with writing_whole(path, stem + ending.lower()) as partial:  # ITK knows its endings only in lower case
        format_of(partial).module.write(partial, values, like)


@contextmanager
def writing_whole(path: Path, partial_name: str | None = None) -> Iterator[Path]:
    """Yield a path in a hidden folder. Once the block has written it, it is flushed to disk and renamed to `path`.

    A file written beside it, such as the voxels of an .mhd header, is moved first.
    """
    try:
        with tempfile.TemporaryDirectory(prefix=".partial-", dir=path.parent) as folder:
            partial = Path(folder, partial_name or path.name)
            yield partial
            written = sorted(Path(folder).iterdir(), key=lambda each: each == partial)
            for each in written:
                with each.open("rb+") as file:
                    os.fsync(file.fileno())
            for each in written:
                each.replace(path if each == partial else path.with_name(each.name))
    except (OSError, RuntimeError, ValueError) as error:
        raise UserError(f"cannot write {path}: {library_message(error)}") from None
