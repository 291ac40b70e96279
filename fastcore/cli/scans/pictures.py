"""PNG, BMP and JPEG, through Pillow."""

from __future__ import annotations

from pathlib import Path

import imagecodecs
import numpy as np
from PIL import ExifTags, Image

from fastcore.cli.scans.header import Header, check_file_size, exif_turn


def read_header(path: Path) -> Header:
    with Image.open(path) as picture:
        if picture.format == "PNG" and getattr(picture, "n_frames", 1) > 1:
            raise ValueError("it is animated; save volumes as NIfTI or TIFF")
        check_file_size(path, picture.height * picture.width // 8, compressed=True)
        channels = 3 if picture.mode in ("P", "CMYK") else len(picture.getbands())
        if picture.tile[0][3] == "LA;16B":  # grey and alpha, which Pillow would widen to RGBA
            channels = 2
        shape = (picture.height, picture.width, 1)
        # To look for EXIF after a PNG's pixels, where viewers ignore it, Pillow would decode them.
        turn = exif_turn(picture.getexif().get(ExifTags.Base.Orientation)) if "exif" in picture.info else None
        alpha = picture.mode in ("LA", "RGBA")
        return Header(path, shape, channels, np.eye(4), positioned=False, alpha=alpha, unit=None, turn=turn)


def read_voxels(header: Header, label: bool) -> np.ndarray:
    """A palette gives an image its colours. In a label it is ignored, since the indices are the values."""
    with Image.open(header.path) as picture:
        if picture.format == "PNG" and picture.mode in ("RGB", "RGBA"):  # Pillow would keep 8 bits of 16
            pixels = imagecodecs.png_decode(header.path.read_bytes())
        else:
            needs_colours = picture.mode == "CMYK" or (picture.mode == "P" and not label)
            pixels = np.array(picture.convert("RGBA") if needs_colours else picture)
    return np.moveaxis(pixels.reshape(*header.shape, -1), -1, 0)[: header.channels]


def write(path: Path, values: np.ndarray, like: Header) -> None:
    highest = 255 if path.suffix.lower() == ".bmp" else 65535
    if values.min() < 0 or values.max() > highest:
        raise ValueError(f"the format holds values from 0 to {highest}, not {values.min()} to {values.max()}; use TIFF")
    Image.fromarray(values[..., 0].astype(np.uint8 if values.max() < 256 else np.uint16)).save(path)
