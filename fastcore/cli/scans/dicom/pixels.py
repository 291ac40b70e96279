"""Decodes a DICOM file's stored values. It is also the plugin by which pydicom decodes with imagecodecs."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import Any

import imagecodecs
import numpy as np
from pydicom import uid
from pydicom.filereader import read_deferred_data_element
from pydicom.pixels import get_decoder
from pydicom.pixels.decoders.base import Decoder

from fastcore.cli.scans.dicom.files import File

_CODECS = {
    **dict.fromkeys(uid.JPEGTransferSyntaxes, "jpeg_decode"),
    **dict.fromkeys(uid.JPEGLSTransferSyntaxes, "jpegls_decode"),
    **dict.fromkeys(uid.JPEG2000TransferSyntaxes, "jpeg2k_decode"),
}
_OPTIONS = {
    "rows": "Rows",
    "columns": "Columns",
    "samples_per_pixel": "SamplesPerPixel",
    "photometric_interpretation": "PhotometricInterpretation",
    "bits_allocated": "BitsAllocated",
    "bits_stored": "BitsStored",
    "pixel_representation": "PixelRepresentation",
}


def stored_frames(file: File) -> Iterator[np.ndarray]:
    """A grey file's frames, one at a time, each of shape (rows, columns)."""
    options = {option: value for option, keyword in _OPTIONS.items() if (value := file.get(keyword)) is not None}
    options |= {"number_of_frames": file.frame_count, "pixel_keyword": file.pixel_keyword}
    options |= {"pixel_vr": file.pixel_element.VR, "allow_excess_frames": False}
    decoder, encoded = _decoder(file.syntax), _pixel_bytes(file)
    if options["bits_allocated"] == 1 and options["rows"] * options["columns"] % 8:
        # Frame by frame, pydicom 3.0 loses the last bits of one that starts inside a byte.
        yield from decoder.as_array(encoded, raw=True, **options)[0].reshape(-1, options["rows"], options["columns"])
        return
    decoded = decoder.iter_array(encoded, raw=True, **options)
    for index in range(file.frame_count):
        if (frame := next(decoded, None)) is None:
            raise ValueError(f"it ends after {index} of its {file.frame_count} frames")
        yield frame[0]


def _pixel_bytes(file: File) -> bytes:
    """Not through the dataset, which would keep them for as long as the header lives."""
    source: Any = file.dataset.buffer or str(file.path)  # pydicom holds a deflated file in its buffer
    return file.pixel_element.value or read_deferred_data_element(open, source, None, file.pixel_element).value or b""


@functools.cache
def _decoder(syntax: uid.UID) -> Decoder:
    if syntax not in _CODECS:
        return get_decoder(syntax)
    decoder = Decoder(syntax)  # our own, so that the rest of the program finds pydicom's as they were
    decoder.add_plugin("imagecodecs", (__name__, "decode_frame"))
    return decoder


def is_available(syntax: str) -> bool:
    return syntax in _CODECS


def decode_frame(encoded: bytes, runner: Any) -> bytearray:
    out = bytearray(runner.frame_length())  # so that a frame cannot claim more than the header, which was checked
    values: np.ndarray = getattr(imagecodecs, _CODECS[runner.transfer_syntax])(encoded, out=out)
    return bytearray(values.astype(runner.pixel_dtype, copy=False).data)  # pydicom may correct the sign in place
