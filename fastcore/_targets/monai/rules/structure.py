"""Transforms that rearrange a sample's keys, or an image's axes and channels."""

from __future__ import annotations

import copy
import operator
from typing import Any

import numpy as np
import torch
from monai import transforms as T
from torch import Tensor

from fastcore._compat.meta_tensor import META, SPATIAL_NDIM
from fastcore._lazy import executor
from fastcore._lazy.compact import CompactArray, private_copy
from fastcore._lazy.image import LazyImage
from fastcore._targets.monai.metadata import AFFINE, Metadata
from fastcore._targets.monai.rules.forms import (
    apply_to_value,
    array_form,
    convert_to_tensor,
    own_metadata,
    present_keys,
)
from fastcore._targets.monai.rules.registry import Images, UnsupportedSample, rule
from fastcore._targets.monai.sample import ARRAY, Sample, is_ordinary_metadata, materialize_keys


@rule(T.Identity, T.Identityd, T.SelectItemsd, T.DeleteItemsd, takes_images=False)
def pass_values_on(transform: Any, images: Images, sample: Sample) -> None:
    """These never look at a value, so MONAI's own code can handle lazy ones."""
    if separator := getattr(transform, "sep", None):  # DeleteItemsd changes the dicts that a dotted key leads into
        materialize_keys([sample], [key.split(separator)[0] for key in transform.keys if separator in key])
    if ARRAY not in sample.values:
        sample.values = transform(sample.values)
        sample.borrowed.intersection_update(sample.values)


@rule(T.CopyItemsd, takes_images=False)
def copy_items(transform: Any, images: Images, sample: Sample) -> None:
    keys, names = present_keys(transform, sample), transform.names
    if len(set(names).difference(sample.values, transform.keys)) != len(transform.keys) * transform.times:
        raise UnsupportedSample("it does not have a name for each copy that is not yet a key")
    for key, name in zip(transform.keys * transform.times, names, strict=True):
        if key not in keys:
            continue
        value = sample.values[key]
        if isinstance(value, CompactArray):
            sample.set(name, copy.copy(value))
        elif image := sample.image(key):
            sample.set(name, twin := image.copy())
            twin.metadata = own_metadata(image)
        else:
            sample.set(name, private_copy(value))


@rule(T.ConcatItemsd, converts_to_tensor=False)
def concat_items(transform: Any, images: Images, sample: Sample) -> None:
    first, *_ = parts = list(images.values())
    if len({(part.spatial_shape, part.dtype, part.metadata.kind, part.device) for part in parts}) > 1:
        raise UnsupportedSample("its keys differ in size, type or device")
    if operator.index(transform.dim) not in (0, -first.ndim):
        raise UnsupportedSample("it joins along a spatial axis")
    channels = [part.channels for part in parts]
    dtype = first.narrow_dtype if len({part.narrow_dtype for part in parts}) == 1 else first.dtype
    joined = executor.allocate((sum(channels), *first.spatial_shape), dtype, first.device)
    executor.write_batch(parts, joined.split(channels))
    sample.set(transform.name, LazyImage(joined, first.dtype, own_metadata(first), first.backend, False))


@rule(T.RepeatChannel, T.RepeatChanneld)
def repeat_channel(transform: Any, images: Images, sample: Sample) -> None:
    repeats = array_form(transform).repeats
    for key, image in images.items():
        values = executor.read_values(image)
        is_view = len(values) == 1
        values = values.expand(repeats, *values.shape[1:]) if is_view else values.repeat_interleave(repeats, 0)
        sample.values[key] = LazyImage(values, image.dtype, image.metadata, image.backend, is_view)


@rule(T.Transpose, T.Transposed)
def transpose(transform: Any, images: Images, sample: Sample) -> None:
    for key, image in images.items():
        indices = array_form(transform).indices or range(image.ndim)[::-1]
        if sorted(indices) != list(range(image.ndim)):
            raise UnsupportedSample(f"its indices are not the numbers from 0 to {image.ndim - 1}")
        if indices[0] == 0:
            image.permute([index - 1 for index in indices[1:]])  # MONAI leaves the affine as it is
        else:
            image = sample.values[key] = _viewed(image, executor.view_values(image).permute(*indices))
        if isinstance(transform, T.Transposed):
            image.metadata.push_record(transform, image.spatial_shape, {"indices": indices})


@rule(T.SqueezeDim, T.SqueezeDimd, takes_images=False)
def squeeze_dim(transform: Any, images: Images, sample: Sample) -> None:
    converter = array_form(transform)
    for key in present_keys(transform, sample):
        if (image := sample.image(key)) and (squeezed := _as_slice(image, converter.dim, converter.update_meta)):
            sample.values[key] = squeezed
        else:
            apply_to_value(converter, sample, key)


def _as_slice(image: LazyImage, dim: Any, updates_affine: Any) -> LazyImage | None:
    """The 2-D image that a 3-D one is without an axis of one voxel. None if MONAI's code must do it, or warn."""
    if image.ndim != 4 or type(dim) is not int or dim not in (1, 2, 3, -1, -2, -3) or image.shape[dim] != 1:
        return None
    convert_to_tensor(image)
    metadata = image.metadata
    if updates_affine and metadata.is_tracked:
        attributes, kept = metadata.final_attributes(), [axis for axis in range(4) if axis != dim % 4 - 1]
        affine = attributes[META].get(AFFINE)
        if affine is None or not np.linalg.det(affine := affine.double().numpy().take(kept, 0).take(kept, 1)):
            return None
        attributes[META][AFFINE] = torch.from_numpy(affine)
        metadata = Metadata(
            metadata.kind, attributes | ({SPATIAL_NDIM: 2} if SPATIAL_NDIM in attributes else {}), False
        )
    squeezed = _viewed(image, executor.view_values(image).squeeze(dim))
    squeezed.metadata = metadata
    return squeezed


def _viewed(image: LazyImage, view: Tensor) -> LazyImage:
    """The image with other axes. `view` is one of its `view_values`."""
    return LazyImage(view, image.dtype, image.metadata, image.backend, image.is_borrowed)


def _unsupported_list(transform: Any) -> str | None:
    return "it has list_output=True" if getattr(transform, "list_output", False) else None


@rule(T.SplitDim, T.SplitDimd, unsupported_options=_unsupported_list, takes_images=False)
def split_dim(transform: Any, images: Images, sample: Sample) -> Any:
    """The parts are views of the whole, so that is computed, and MONAI's code makes them. Other keys stay lazy."""
    materialize_keys([sample], present_keys(transform, sample))
    if ARRAY in sample.values:
        return transform(sample.values[ARRAY])
    sample.values = transform(sample.values)
    return None


@rule(T.ConvertToMultiChannelBasedOnBratsClasses, T.ConvertToMultiChannelBasedOnBratsClassesd, converts_to_tensor=False)
def brats_regions(transform: Any, images: Images, sample: Sample) -> None:
    enhancing = getattr(array_form(transform), "et_label", 4)
    for key, image in images.items():
        if (image.ndim == 4 and image.channels > 1) or enhancing not in range(128):
            raise UnsupportedSample("it is not given one channel of small labels")
        if image.metadata.is_tracked and not is_ordinary_metadata(image.metadata.attributes, 3):
            raise UnsupportedSample("it makes a 3-D image of one with 2-D metadata")
        labels = executor.read_values(image)
        regions = _brats_regions(labels[0] if image.ndim == 4 else labels, enhancing)
        is_strided = not regions.is_contiguous()
        sample.values[key] = LazyImage(regions, torch.bool, own_metadata(image), image.backend, is_strided)


def _brats_regions(labels: Tensor, enhancing: int) -> Tensor:
    """The tumour core, the whole tumour and the enhancing tumour, with the labels' own order in memory."""
    order = sorted(range(3), key=labels.stride, reverse=True)
    labels = labels.permute(order)
    core, whole, active = regions = labels.new_empty((3, *labels.shape), dtype=torch.bool)
    torch.eq(labels, enhancing, out=active)
    torch.eq(labels, 1, out=core).logical_or_(active)
    torch.eq(labels, 2, out=whole).logical_or_(core)
    return regions.permute(0, *(np.argsort(order) + 1).tolist())
