"""Loading images, and giving them a channel axis.

A file's voxels stay as the file has them until the first pass reads them. For NIfTI, MONAI's own code makes the
metadata and decides the order of the axes, on a tiny stand-in whose axes can be told apart by their lengths.
"""

from __future__ import annotations

import math
import os
import zlib
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from monai import transforms as T
from monai.data import MetaTensor, get_track_meta
from monai.data.image_reader import NibabelReader
from monai.utils import MetaKeys, ensure_tuple
from torch import Tensor

from fastcore._compat.image_reader import DelegatingNibabelReader, array_loader
from fastcore._compat.meta_tensor import META, SPATIAL_NDIM
from fastcore._lazy import executor
from fastcore._lazy.backends import Backends
from fastcore._lazy.compact import CompactArray
from fastcore._lazy.image import LazyImage
from fastcore._nifti import read_voxels, scaled_dtype
from fastcore._targets.monai.metadata import Metadata
from fastcore._targets.monai.rules.decoding import decoded, expecting
from fastcore._targets.monai.rules.forms import apply_to_value, array_form, present_keys
from fastcore._targets.monai.rules.pictures import is_picture, read_picture
from fastcore._targets.monai.rules.registry import Images, UnsupportedSample, rule
from fastcore._targets.monai.sample import ARRAY, Sample, is_ordinary_metadata
from fastcore._tree import as_plain_tensor, copied, leaves, map_leaves, wrap_as_subclass

_MAX_FILES = 8  # for one key; the stand-in's own axes are longer than that
_HOST = torch.device("cpu")
_CHANNEL_DIM = MetaKeys.ORIGINAL_CHANNEL_DIM


class _LoadedArray(CompactArray):
    """Voxels in a file's order of axes. Reading them gives a contiguous tensor, as MONAI's loading does."""

    def read(self) -> Any:
        values, backend = self.values, Backends()[_HOST]
        if backend and values.dim() <= 4:
            source = values[(None,) * (4 - values.dim())]
            image = LazyImage(source, self.dtype, Metadata.default(False, 4), backend, True)
            values = executor.materialize([image])[0].view(values.shape)
        else:
            values = values.to(self.dtype, memory_format=torch.contiguous_format, copy=True)
        return wrap_as_subclass(values, self.kind, map_leaves(copied, self.attributes))


@rule(
    T.LoadImage,
    T.LoadImaged,
    unsupported_options=lambda t: None if getattr(t, "image_only", True) else "it returns the metadata too",
    takes_images=False,
)
def load_image(transform: Any, images: Images, sample: Sample) -> None:
    loader = transform if ARRAY in sample.values else array_loader(transform)
    keys = present_keys(transform, sample)
    if sample.backends[_HOST] and loader.image_only and all(is_picture(loader, sample.values[key]) for key in keys):
        loaded = {key: load_picture(loader, sample.values[key]) for key in keys}
    elif loader is transform:
        loaded = load_files(loader, sample, keys, lambda reader: {ARRAY: loader(sample.values[ARRAY], reader)})
    else:
        loaded = load_files(loader, sample, keys, lambda reader: transform(sample.values, reader))
    for key, value in loaded.items():
        if value is not sample.values.get(key):
            sample.set(key, value)


def files_of(transform: Any, data: Any) -> list[Any]:
    """The names that the transform will be given, if it loads files."""
    values = data.values if type(data) is Sample else data if type(data) is dict else {ARRAY: data}
    keys = transform.keys if isinstance(transform, T.LoadImaged) else (ARRAY,) * isinstance(transform, T.LoadImage)
    return leaves([values.get(key) for key in keys])


def load_picture(loader: Any, name: Any) -> CompactArray:
    """What a `LoadImage` makes of a file that passes `is_picture`."""
    pixels, attributes = read_picture(loader, name)
    picture = _LoadedArray(pixels, torch.float32, _HOST, MetaTensor if attributes else Tensor, attributes)
    return _channel_first(T.EnsureChannelFirst(), picture) if loader.ensure_channel_first else picture


def load_files(loader: Any, sample: Sample, keys: list[Any], load: Callable[[Any], dict[Any, Any]]) -> dict[Any, Any]:
    """The result of `load`, which runs MONAI's loading with the reader that it is given. NIfTI files stay compact."""
    files = {key: ensure_tuple(sample.values[key]) for key in keys}
    proxies: list[Any] = []
    reader = _stand_in_reader(loader, list(files.values()), proxies) if sample.backends[_HOST] else None
    try:
        loaded = load(reader)
    except (EOFError, zlib.error) as error:  # gzip does not say which file
        listed = ", ".join(str(name) for names in files.values() for name in names)
        raise OSError(f"a file is damaged or truncated ({error}), among: {listed}") from error
    headers = {proxy.file_like: proxy for proxy in proxies}

    def read(name: str) -> np.ndarray:  # perhaps for a later sample
        return read_voxels(headers[name] if name in headers else NibabelReader().read(name).dataobj)

    with expecting(headers):
        for key, names in files.items() if reader else ():
            own, proxies = proxies[: len(names)], proxies[len(names) :]
            loaded[key] = _loaded_array(own, loaded[key], read)
    return loaded


@rule(T.EnsureChannelFirst, T.EnsureChannelFirstd, takes_images=False)
def ensure_channel_first(transform: Any, images: Images, sample: Sample) -> None:
    adjuster = array_form(transform)
    for key in present_keys(transform, sample):
        value = sample.values[key]
        if isinstance(value, CompactArray) and value.kind is not np.ndarray and value.values.dim() <= 5:
            sample.set(key, _channel_first(adjuster, value))
        else:
            apply_to_value(adjuster, sample, key)  # its result is a view


def _channel_first(adjuster: Any, array: CompactArray) -> CompactArray:
    values, kind, attributes = array.values, array.kind, array.attributes
    axis = attributes[META].get(_CHANNEL_DIM) if kind is MetaTensor and adjuster.input_channel_dim is None else None
    has_none = type(axis) is float and math.isnan(axis)
    rank = values.dim() - (not has_none)
    # In these cases MONAI leaves the metadata as it is.
    is_usual = (has_none or axis == -1) and attributes.get(SPATIAL_NDIM, rank) == rank and get_track_meta()
    if is_usual and is_ordinary_metadata(attributes, rank):
        values = values.unsqueeze(0) if has_none else values.movedim(-1, 0)
    else:
        shape = _stand_in_shape(values.shape)
        result = adjuster(wrap_as_subclass(torch.empty(shape), kind, map_leaves(copied, attributes)))
        values, kind, attributes = _rearranged(values, shape, as_plain_tensor(result).shape), type(result), vars(result)
    holder = _LoadedArray if isinstance(array, _LoadedArray) else CompactArray
    view = holder(values, array.dtype, array.device, kind, attributes)
    view.is_exposed = array.is_exposed
    return view


def is_nifti(loader: Any, names: Sequence[Any]) -> bool:
    """Whether a `LoadImage` would read these files with plain nibabel."""
    if not all(isinstance(n, (str, os.PathLike)) and str(n).lower().endswith((".nii", ".nii.gz")) for n in names):
        return False
    reader = _first_reader(loader, names)
    if type(reader) is not NibabelReader or reader.kwargs or reader.as_closest_canonical or reader.to_gpu:
        return False
    return not any(callable(value) for value in vars(reader).values())


def _first_reader(loader: Any, names: Sequence[Any]) -> Any:
    return next(
        (each for each in reversed(loader.readers) if not loader.auto_select or each.verify_suffix(names)), None
    )


def _stand_in_reader(loader: Any, file_groups: list[Sequence[Any]], proxies: list[Any]) -> Any:
    """A reader that adds each file's `ArrayProxy` to `proxies`. None unless MONAI would use plain nibabel for all."""
    names = [name for group in file_groups for name in group]
    if not is_nifti(loader, names) or not all(file_groups):
        return None
    reader = _first_reader(loader, names)
    is_stacked = any(len(group) > 1 for group in file_groups)
    if is_stacked and (reader.channel_dim is not None or max(map(len, file_groups)) > _MAX_FILES):
        return None

    def stand_in(image: Any) -> np.ndarray:
        proxy = image.dataobj
        is_ordinary = type(proxy).__name__ == "ArrayProxy" and proxy.dtype.kind in "iuf" and proxy.dtype.itemsize <= 8
        if not is_ordinary or not 2 <= len(proxy.shape) <= 5 or 0 in proxy.shape:
            raise UnsupportedSample("a file does not hold an image of real numbers")
        proxies.append(proxy)
        return np.zeros(_stand_in_shape(proxy.shape, _MAX_FILES if is_stacked else 1), scaled_dtype(proxy))

    return DelegatingNibabelReader(reader, stand_in)


def _loaded_array(proxies: list[Any], stand_in: Tensor, read: Callable[[str], np.ndarray]) -> _LoadedArray:
    """The voxels of one key's files, with the axes, dtype and metadata that MONAI has given their stand-in."""
    result, shape = as_plain_tensor(stand_in), proxies[0].shape
    if len(proxies) > 1 and (len(shape) > 3 or any(proxy.shape != shape for proxy in proxies)):
        raise UnsupportedSample("it joins files that have channels of their own")
    arrays = [_narrow_voxels(proxy, result.numpy().dtype, read) for proxy in proxies]
    before = _stand_in_shape(shape, _MAX_FILES if max(result.shape) > _MAX_FILES else 1)
    if len(arrays) == 1:
        values = torch.from_numpy(arrays[0])
    else:
        values = torch.from_numpy(np.stack([array.T for array in arrays]).T)
        before = (*before, len(arrays))
    return _LoadedArray(_rearranged(values, before, result.shape), result.dtype, _HOST, type(stand_in), vars(stand_in))


def _narrow_voxels(proxy: Any, dtype: np.dtype[Any], read: Callable[[str], np.ndarray]) -> np.ndarray:
    """In `dtype`, or in a narrower one that the gather reads and `dtype` holds exactly."""
    try:
        voxels = decoded(proxy.file_like, read)
        voxels = read_voxels(proxy) if voxels is None else voxels
    except (OSError, EOFError) as error:
        raise OSError(f"{proxy.file_like} is damaged or truncated: {error}") from error
    is_narrow = voxels.dtype in (np.uint8, np.int8, np.int16, np.float32) and np.can_cast(voxels.dtype, dtype)
    return voxels if is_narrow else voxels.astype(dtype, copy=False)


def _stand_in_shape(shape: Sequence[int], longer_than: int = 1) -> tuple[int, ...]:
    return tuple(1 if length == 1 else longer_than + 1 + axis for axis, length in enumerate(shape))


def _rearranged(values: Tensor, before: Sequence[int], after: Sequence[int]) -> Tensor:
    """A view of `values` with its axes moved as they were in a stand-in whose shape went from `before` to `after`."""
    axes = [before.index(length) if length > 1 else None for length in after]
    sizes = [1 if axis is None else values.shape[axis] for axis in axes]
    return values.as_strided(sizes, [1 if axis is None else values.stride(axis) for axis in axes])
