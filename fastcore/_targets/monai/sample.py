"""A sample on its way through fused transforms."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from monai.data import MetaTensor
from torch import Tensor

from fastcore._compat.meta_tensor import IS_BATCH, META, PENDING_OPERATIONS, SPATIAL_NDIM
from fastcore._lazy import executor
from fastcore._lazy.backends import Backends
from fastcore._lazy.compact import CompactArray, private_copy
from fastcore._lazy.image import LazyImage
from fastcore._ops.gather.spec import COPY, OUTPUTS
from fastcore._ops.memory import is_unreadable
from fastcore._targets.monai.metadata import AFFINE, Metadata
from fastcore._tree import as_plain_tensor

ARRAY = object()  # the only key of a sample that is not a dict, which is what MONAI's array transforms take

_NUMPY_DTYPES = {np.dtype(name) for name in ("?", "u1", "i1", "i2", "i4", "i8", "f2", "f4", "f8")}
_HOST = torch.device("cpu")
_WRONG_AXES = "does not have a channel axis and two or three spatial axes"


class Sample:
    """A dict whose values may be lazy images or compact arrays.

    The values of the `borrowed` keys belong to a cache or to other samples too, and are copied before anyone gets them.
    """

    numpy_keys: Iterable[Any] = ()  # those that held NumPy arrays until the current transform began

    def __init__(self, values: dict[Any, Any], borrowed: Iterable[Any], backends: Backends) -> None:
        self.values, self.borrowed, self.backends = values, set(borrowed), backends

    @classmethod
    def of(cls, item: Any, is_borrowed: bool, backends: Backends) -> Sample:
        values = dict(item) if type(item) is dict else {ARRAY: item}
        return cls(values, values if is_borrowed else (), backends)

    def image(self, key: Any) -> LazyImage | None:
        """The value as a lazy image that this sample may change. None if it is missing, or is no such image."""
        value = self.values.get(key)
        if type(value) is LazyImage:
            return value
        if type(image := _image_or_reason(value, key in self.borrowed, self.backends)) is not LazyImage:
            return None
        self.values[key] = image
        return image

    def why_no_image(self, key: Any) -> str:
        """Why `image` gives None, in words that can follow "not fused, as"."""
        if key not in self.values:
            return f"the sample has no {key!r}"
        subject = "its input" if key is ARRAY else repr(key)
        return f"{subject} {_image_or_reason(self.values[key], False, self.backends)}"

    def set(self, key: Any, value: Any) -> None:
        """Put a value that belongs to this sample alone under a key."""
        self.values[key] = value
        self.borrowed.discard(key)

    def copy(self) -> Sample:
        """An independent sample, as each that a multi-sample crop returns."""
        values = {key: value.copy() if type(value) is LazyImage else value for key, value in self.values.items()}
        return Sample(values, values, self.backends)


def borrow(item: Any, backends: Backends) -> Any:
    """Wrap a cached item, so that no transform can change it."""
    if type(item) is list:
        return [borrow(part, backends) for part in item]
    sample = Sample.of(item, True, backends)
    return materialize(sample) if isinstance(item, (list, tuple)) else sample


def settle(data: Any, needed: Iterable[Any] = ()) -> Any:
    """Compute the `needed` keys, and any other whose value the user's code could change, or a pass get wrong.

    That leaves compact arrays, and what has only been cropped, flipped or padded of them. Returns `data`.
    """
    samples = samples_in(data)
    keys = [key for sample in samples for key, value in sample.values.items() if not _can_wait(value)]
    materialize_keys(samples, {*needed, *keys})
    return data


def _can_wait(value: Any) -> bool:
    if type(value) is LazyImage:
        return _can_wait(value.cached) and value.resample.mode == COPY and not value.program
    return isinstance(value, CompactArray) and not value.is_exposed


def materialize_keys(samples: Iterable[Sample], keys: Iterable[Any] | None = None) -> None:
    """Give the samples the values that MONAI would have now, under all their keys or some."""
    places, images = [], []
    for sample in samples:
        values, copies = sample.values, {}
        for key in values if keys is None else values.keys() & keys:
            if type(value := values[key]) is LazyImage:
                places.append((sample, key))
                images.append(value)
            elif key in sample.borrowed or isinstance(value, CompactArray):
                copies[key] = value
        if copies:
            values.update(private_copy(copies))
            sample.borrowed.difference_update(copies)
    for (sample, key), result in zip(places, executor.materialize(images) if images else (), strict=True):
        sample.set(key, result)


def samples_in(data: Any) -> list[Sample]:
    """The samples in a sample, or in lists of them at any depth."""
    if type(data) is list:
        return [sample for item in data for sample in samples_in(item)]
    return [data] if type(data) is Sample else []


def materialize(data: Any) -> Any:
    """`data` with each sample in it replaced by the dict or array that MONAI would have now."""
    materialize_keys(samples := samples_in(data))
    return _unwrapped(data) if samples else data


def _unwrapped(data: Any) -> Any:
    if type(data) is list:
        return [_unwrapped(item) for item in data]
    return data.values.get(ARRAY, data.values) if type(data) is Sample else data


def lazy_image(value: Any, is_borrowed: bool, backends: Backends) -> LazyImage | None:
    """None for anything but a channel-first 2-D or 3-D image, on a device where the gather is compiled."""
    image = _image_or_reason(value, is_borrowed, backends)
    return None if isinstance(image, str) else image


def _image_or_reason(value: Any, is_borrowed: bool, backends: Backends) -> LazyImage | str:
    kind, compact = type(value), None
    if isinstance(value, CompactArray):
        compact, source, kind, attributes = value, value.values, value.kind, value.attributes
        dtype, device, is_borrowed = value.dtype, value.device, True
    elif kind is Tensor or kind is MetaTensor:
        source, attributes = as_plain_tensor(value), vars(value)
        if source.requires_grad or source.layout != torch.strided or source.is_nested or is_unreadable(source):
            return "requires gradients" if source.requires_grad else "is not an ordinary dense tensor"
        dtype, device = source.dtype, source.device
    elif kind is np.ndarray:
        if value.dtype not in _NUMPY_DTYPES or value.ndim not in (3, 4):
            return _WRONG_AXES if value.dtype in _NUMPY_DTYPES else f"has dtype {value.dtype}"
        flags = value.flags
        is_shareable = flags.writeable and flags.aligned and (flags.c_contiguous or flags.f_contiguous)
        source = torch.from_numpy(value if is_shareable and min(value.strides) >= 0 else value.copy())
        # MONAI makes a contiguous copy of any other array.
        attributes, dtype, device, is_borrowed = {}, source.dtype, _HOST, is_borrowed or not flags.c_contiguous
    else:
        return f"is a {kind.__name__}, and not an array or a tensor"
    if source.dim() not in (3, 4) or not source.numel():
        return _WRONG_AXES if source.numel() else "is empty"
    if dtype not in OUTPUTS:
        return f"has dtype {dtype}"
    if not backends[device]:
        return f"is on {device}, where the compiled backend is not available"
    if kind is MetaTensor and not is_ordinary_metadata(attributes, source.dim() - 1):
        return "is a batch, has pending operations, or has an affine that does not fit its axes"
    image = LazyImage(source, dtype, Metadata(kind, attributes, is_borrowed), backends[device], is_borrowed)
    image.cached, image.device = compact, device
    return image


def is_ordinary_metadata(attributes: dict[str, Any], spatial_ndim: int) -> bool:
    """Whether a MetaTensor's attributes are those of one image, with that many spatial axes and nothing pending."""
    if type(attributes.get(META)) is not dict or attributes.get(PENDING_OPERATIONS) or attributes.get(IS_BATCH):
        return False
    if (affine := attributes[META].get(AFFINE)) is not None:
        if type(affine) is not Tensor or not affine.is_cpu or affine.requires_grad:
            return False
        if affine.shape not in ((4, 4), (spatial_ndim + 1,) * 2):
            return False
    return attributes.get(SPATIAL_NDIM, 3) >= spatial_ndim
