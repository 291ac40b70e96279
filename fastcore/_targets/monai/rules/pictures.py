"""Reads a PNG, JPEG or BMP file as `LoadImage` does, whose own steps take longer than decoding a small one."""

from __future__ import annotations

import functools
import math
import os
from pathlib import Path
from typing import Any

import numpy as np
import torch
from monai.data import get_track_meta
from monai.data.image_reader import NibabelReader, NrrdReader, NumpyReader, PILReader
from monai.utils import ImageMetaKey, MetaKeys, TraceKeys
from torch import Tensor

from fastcore._compat.meta_tensor import META, default_attributes
from fastcore._targets.monai.metadata import AFFINE
from fastcore._targets.monai.rules import dtypes
from fastcore._targets.monai.rules.decoding import decoded
from fastcore._targets.monai.rules.registry import UnsupportedSample
from fastcore._targets.upstream import Upstream

_JUDGE_BY_SUFFIX = (PILReader, NibabelReader, NumpyReader, NrrdReader)
_READERS = Upstream(*_JUDGE_BY_SUFFIX)
_SHAPE, _CHANNEL_DIM, _FILENAME = MetaKeys.SPATIAL_SHAPE, MetaKeys.ORIGINAL_CHANNEL_DIM, ImageMetaKey.FILENAME_OR_OBJ
_OPTIONS = {"converter", "reverse_indexing", "kwargs"}  # any other attribute may replace one of the reader's methods
_IDENTITY = torch.eye(4, dtype=torch.float64, device="cpu")


def is_picture(loader: Any, name: Any) -> bool:
    """Whether a `LoadImage` would read this one file with MONAI's `PILReader`, as float32 and with all its metadata."""
    if dtypes.of(loader.dtype) is not torch.float32 or loader.pattern is not None:
        return False
    reader = _reader(loader, name) if isinstance(name, (str, Path)) else None
    is_plain = type(reader) is PILReader and vars(reader).keys() == _OPTIONS and not _READERS.reason
    return is_plain and (get_track_meta() or not loader.ensure_channel_first)


def read_picture(loader: Any, name: Any) -> tuple[Tensor, dict[str, Any]]:
    """The pixels in MONAI's order of axes, and a MetaTensor's attributes, if those are tracked. Copy them to write."""
    reader = _reader(loader, name)
    is_normal = isinstance(name, str) and not name.startswith("~") and os.path.normpath(name) == name
    name = str(Path(name).expanduser() if loader.expanduser and not is_normal else name)  # pathlib is slow
    try:
        is_plain = not (reader.converter or reader.kwargs)
        picture = (is_plain and decoded(name, functools.partial(_loaded, reader))) or reader.read((name,))
    except Exception as error:  # MONAI may go on to its other readers
        raise UnsupportedSample(f"PIL cannot open a file ({type(error).__name__})") from error
    rows = np.asarray(picture)
    if rows.ndim not in (2, 3):
        raise UnsupportedSample("a converter does not return a picture")
    is_grey = rows.ndim == 2
    planes = rows.T if reader.reverse_indexing else rows if is_grey else rows.transpose(2, 0, 1)
    pixels = torch.from_numpy(np.array(planes, np.uint8 if rows.dtype == np.uint8 else np.float32, order="C"))
    meta = {
        "format": picture.format or str(TraceKeys.NONE),
        "mode": picture.mode,
        "width": picture.width,
        "height": picture.height,
        _SHAPE: np.array(picture.size),
        _CHANNEL_DIM: math.nan if is_grey else -1,
        _FILENAME: name,
        AFFINE: _IDENTITY,
    }
    attributes = default_attributes(3) | {META: meta} if get_track_meta() else {}
    return pixels if is_grey else pixels.permute(1, 2, 0), attributes


def _loaded(reader: Any, name: str) -> Any:
    (picture := reader.read((name,))).load()
    return picture


def _reader(loader: Any, name: str | Path) -> Any:
    """The first one that MONAI would try, if that can be told from the name's end."""
    if not loader.auto_select:
        return loader.readers[-1]
    stem, _, suffixes = os.path.basename(name).partition(".")
    index = _reader_index(tuple(map(type, loader.readers)), suffixes) if stem else None
    return None if index is None else loader.readers[index]


@functools.lru_cache(256)
def _reader_index(kinds: tuple[type, ...], suffixes: str) -> int | None:
    for index, kind in reversed(list(enumerate(kinds))):
        if kind not in _JUDGE_BY_SUFFIX:
            return None
        if kind().verify_suffix(f"any.{suffixes}"):
            return index
    return None
