"""Transforms that renumber, clean or index a label map, or mask an image by one."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from monai import transforms as T
from monai.transforms.utils import is_positive
from torch import Tensor

from fastcore._lazy import executor
from fastcore._lazy.image import LazyImage
from fastcore._lazy.voxel_index import search
from fastcore._ops.gather.spec import OUTPUTS
from fastcore._targets.monai.components import KEEP_LARGEST
from fastcore._targets.monai.rules import dtypes
from fastcore._targets.monai.rules.forms import array_form, own_metadata
from fastcore._targets.monai.rules.label_crop import checked_guide
from fastcore._targets.monai.rules.registry import Images, UnsupportedSample, rule
from fastcore._targets.monai.sample import ARRAY, Sample, lazy_image, settle
from fastcore._tree import as_plain_tensor, wrap_as_subclass


def _unsupported_dtype(transform: Any) -> str | None:
    dtype = array_form(transform).dtype
    return None if dtypes.of(dtype) in OUTPUTS else f"its dtype is {dtype}"


@rule(T.MapLabelValue, T.MapLabelValued, unsupported_options=_unsupported_dtype, converts_to_tensor=False)
def map_label_value(transform: Any, images: Images, sample: Sample) -> None:
    """Labels that are stored in bytes go through a table, which MONAI's own code fills."""
    mapper = array_form(transform)
    for image in images.values():
        values = executor.read_values(image)
        if values.dtype == torch.uint8 and values.is_cpu:
            table = mapper(torch.arange(256).to(image.dtype))
            narrow = table.to(torch.uint8) if table.dtype.itemsize > 1 else table
            stored = narrow if torch.equal(narrow.to(table.dtype), table) else table
            image.replace_values(_looked_up(stored, values))
            image.cast(table.dtype)
        else:
            image.replace_values(mapper(values.to(image.dtype)))
        image.metadata = own_metadata(image)


def _looked_up(table: Tensor, indices: Tensor) -> Tensor:
    entries = table.view(getattr(torch, f"int{8 * table.dtype.itemsize}")).numpy()  # NumPy has no bfloat16
    return torch.from_numpy(entries[np.ascontiguousarray(indices.numpy())]).view(table.dtype)


def _unsupported_selection(transform: Any) -> str | None:
    return None if array_form(transform).select_fn is is_positive else "it has a select_fn of your own"


@rule(T.MaskIntensity, T.MaskIntensityd, unsupported_options=_unsupported_selection)
def mask_intensity(transform: Any, images: Images, sample: Sample) -> None:
    key, given = getattr(transform, "mask_key", None), array_form(transform).mask_data
    for image in images.values():
        mask = lazy_image(given, True, sample.backends) if key is None else sample.image(key)
        mask = checked_guide(mask, image.spatial_shape)
        if mask.channels not in (1, image.channels):
            raise UnsupportedSample("its mask has neither one channel nor the image's")
        values = executor.read_values(mask)
        if mask.dtype != image.dtype:  # MONAI converts the mask, which can round it to 0
            values = values.to(mask.dtype).to(image.dtype)
        masked = executor.read_values(image).to(image.dtype) * (values.to(image.device) > 0)
        image.replace_values(masked)
        image.is_borrowed = not masked.is_contiguous()


def _unsupported_labels(transform: Any) -> str | None:
    has_text = any(isinstance(label, str) for label in array_form(transform).applied_labels or ())
    return "its applied_labels are text, and not numbers" if has_text else None


@rule(T.KeepLargestConnectedComponent, T.KeepLargestConnectedComponentd, unsupported_options=_unsupported_labels)
def keep_largest(transform: Any, images: Images, sample: Sample) -> None:
    converter = array_form(transform)
    if any(map(executor.is_view, images.values())):  # it writes into its input, which other keys may have yet to read
        settle(sample, images)
        for key in images:
            sample.set(key, KEEP_LARGEST(converter, sample.values[key]))
        return
    for image in images.values():
        labels = executor.allocate(image.shape, image.narrow_dtype, image.device)
        executor.write_batch([image], [labels])
        image.start_pass(as_plain_tensor(KEEP_LARGEST(converter, labels)))


def _unsupported_shape(transform: Any) -> str | None:
    return None if array_form(transform).output_shape is None else "it has an output_shape"


@rule(T.FgBgToIndices, T.FgBgToIndicesd, unsupported_options=_unsupported_shape, converts_to_tensor=False)
def foreground_and_background(transform: Any, images: Images, sample: Sample) -> Any:
    image_key, threshold = getattr(transform, "image_key", None), array_form(transform).image_threshold
    found: dict[str, Any] = {}
    for key, label in images.items():
        guides = [label, checked_guide(sample.image(image_key), label.spatial_shape)] if image_key else [label]
        if any(guide.device.type != "cpu" for guide in guides):
            raise UnsupportedSample("on a GPU, its own code finds the indices with less work")
        values, is_array = [(executor.read_values(g), g.dtype) for g in guides], label.metadata.kind is np.ndarray
        both = tuple(_like(label, index.all()) for index in search(values, threshold, None, is_array, None, False))
        if key is ARRAY:
            return both
        found |= {str(key) + transform.fg_postfix: both[0], str(key) + transform.bg_postfix: both[1]}
    for key, indices in found.items():
        sample.set(key, indices)
    return None


def _like(label: LazyImage, indices: np.ndarray) -> Any:
    if (metadata := own_metadata(label)).kind is np.ndarray:
        return indices
    return wrap_as_subclass(torch.from_numpy(indices), metadata.kind, metadata.final_attributes())
