"""Reads one case's files, and checks that they fit together."""

from __future__ import annotations

import gzip
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import nibabel
import numpy as np
from PIL import Image

from fastcore.cli._errors import UserError
from fastcore.cli._task import Case, Labels, checksum, standardise

NIFTI_ENDINGS = (".nii.gz", ".nii")
PICTURE_ENDINGS = (".png", ".bmp", ".tif", ".tiff")


def read_case(name: str, image_paths: Sequence[Path], label_path: Path, labels: Labels) -> Case:
    images, values = [_read_array(path, colours=True) for path in image_paths], _read_array(label_path, colours=False)
    while values.ndim > 3 and values.shape[-1] == 1:
        values = values[..., 0]
    if values.ndim not in (2, 3) or values.size == 0:
        raise UserError(f"{label_path} has shape {values.shape}; expected a 2D or 3D map of label values")
    if values.ndim == 2:  # so that it does not matter which files of a 2D data set keep a third axis
        values = values[..., None]
    channels = []
    for path, array in zip(image_paths, images, strict=True):
        # NIfTI keeps channels after the three axes of space.
        if (*array.shape, 1)[:3] != values.shape:
            shape = values.shape[:2] if values.shape[2] == 1 else values.shape
            raise UserError(f"{path} has shape {array.shape} but its label {label_path} has shape {shape}")
        channels.append(np.moveaxis(array.reshape(*values.shape, -1), -1, 0))
    image = np.concatenate(channels) if len(channels) > 1 else channels[0]

    declared = labels.values
    label = np.zeros(values.shape, np.uint8 if len(declared) < 256 else np.int32)
    for number, value in enumerate(declared, 1):
        label[np.abs(values - value) < 0.01] = number  # NIfTI's scale factors leave whole numbers slightly off
    if (undeclared := values[(label == 0) & (np.abs(values) >= 0.01)]).size:
        raise UserError(
            f"{label_path} contains the value {undeclared[0]:g}, but dataset.json declares {[0, *declared]}"
        )
    return Case(name, standardise(image), label[None], checksum(image, label))


def _read_array(path: Path, colours: bool) -> np.ndarray:
    if not path.is_file():
        raise UserError(f"{path} does not exist, but its case needs it")
    picture = path.name.lower().endswith(PICTURE_ENDINGS)
    try:
        array = _read_picture(path, colours) if picture else _read_nifti(path)
    except Exception as error:  # nibabel, Pillow, gzip and zlib each have their own ways to refuse a file
        kind = "picture" if picture else "NIfTI file"
        raise UserError(f"{path} is not a readable {kind}: {' '.join(str(error).split())}") from None
    if not np.isfinite(array).all():
        raise UserError(f"{path} contains NaN or infinite values")
    return array


def _read_nifti(path: Path) -> np.ndarray:
    volume: Any = nibabel.load(path, mmap=False)
    if path.suffix.lower() == ".gz" and isinstance(volume, nibabel.Nifti1Image):
        # nibabel stops reading before gzip's checksum, and so takes damaged voxels for good ones.
        volume = type(volume).from_bytes(gzip.decompress(path.read_bytes()))
    return volume.get_fdata(dtype=np.float32)


def _read_picture(path: Path, colours: bool) -> np.ndarray:
    """Shape (rows, columns), or (rows, columns, 1, 3) for colour, as in NIfTI. A label's palette is ignored."""
    with Image.open(path) as picture:
        if getattr(picture, "n_frames", 1) > 1:
            raise ValueError("it has several pages; save volumes as NIfTI")
        mode = {"LA": "L", "RGBA": "RGB", "CMYK": "RGB", "P": "RGB" if colours else "P"}.get(picture.mode)
        array = np.asarray(picture.convert(mode) if mode else picture, dtype=np.float32)
    if array.ndim == 2:
        return array
    if not colours and (array != array[..., :1]).any():
        raise ValueError("it is in colour, but a label needs one value per pixel")
    return array[:, :, None] if colours else array[..., 0]
