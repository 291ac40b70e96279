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
from fastcore._ops.gather.spec import OUTPUTS
from fastcore._ops.memory import is_unreadable
from fastcore._targets.monai.metadata import AFFINE, Metadata
from fastcore._tree import as_plain_tensor

ARRAY = object()  # the only key of a sample that is not a dict, which is what MONAI's array transforms take

_NUMPY_DTYPES = {np.dtype(name) for name in ("?", "u1", "i1", "i2", "i4", "i8", "f2", "f4", "f8")}
_HOST = torch.device("cpu")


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
        image = lazy_image(value, key in self.borrowed, self.backends)
        if image:
            self.values[key] = image
        return image

    def set(self, key: Any, value: Any) -> None:
        """Put a value that belongs to this sample alone under a key."""
        self.values[key] = value
        self.borrowed.discard(key)

    def copy(self) -> Sample:
        """An independent sample, as each that a multi-sample crop returns."""
        values = {key: value.copy() if type(value) is LazyImage else value for key, value in self.values.items()}
        return Sample(values, values, self.backends)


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
    materialize_keys(samples_in(data))
    return _unwrapped(data)


def _unwrapped(data: Any) -> Any:
    if type(data) is list:
        return [_unwrapped(item) for item in data]
    return data.values.get(ARRAY, data.values) if type(data) is Sample else data


def lazy_image(value: Any, is_borrowed: bool, backends: Backends) -> LazyImage | None:
    """None for anything but a channel-first 2-D or 3-D image, on a device where the gather is compiled."""
    kind, compact = type(value), None
    if isinstance(value, CompactArray):
        compact, source, kind, attributes = value, value.values, value.kind, value.attributes
        dtype, device, is_borrowed = value.dtype, value.device, True
    elif kind is Tensor or kind is MetaTensor:
        source, attributes = as_plain_tensor(value), vars(value)
        if source.requires_grad or source.layout != torch.strided or source.is_nested or is_unreadable(source):
            return None
        dtype, device = source.dtype, source.device
    elif kind is np.ndarray and value.dtype in _NUMPY_DTYPES and value.ndim in (3, 4):
        flags = value.flags
        is_shareable = flags.writeable and flags.aligned and (flags.c_contiguous or flags.f_contiguous)
        source = torch.from_numpy(value if is_shareable and min(value.strides) >= 0 else value.copy())
        # MONAI makes a contiguous copy of any other array.
        attributes, dtype, device, is_borrowed = {}, source.dtype, _HOST, is_borrowed or not flags.c_contiguous
    else:
        return None
    if source.dim() not in (3, 4) or dtype not in OUTPUTS or not source.numel() or not backends[device]:
        return None
    if kind is MetaTensor and not is_ordinary_metadata(attributes, source.dim() - 1):
        return None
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
