"""MONAI's transforms that clean a segmentation by its connected components."""

from __future__ import annotations

import functools
import itertools
import warnings
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from monai.data import MetaTensor
from monai.transforms import utils as stock_utils
from monai.utils import convert_to_dst_type, ensure_tuple_rep
from torch import Tensor

from fastcore._targets.labelling import (
    Runs,
    as_label_array,
    bounding_box,
    fill_voxels,
    holes,
    label_components,
    outside_largest,
)
from fastcore._targets.monai.postprocessor import Postprocessor, as_plain_image, wrap_like
from fastcore._targets.target import Reporter, Unsupported


class _KeepLargestConnectedComponent(Postprocessor):
    def run(self, reporter: Reporter, owner: Any, /, img: Any) -> Any:
        image = _as_segmentation(img, owner.connectivity)
        if owner.num_components < 0:
            raise Unsupported("num_components is negative")
        if len(image) > 1 if owner.is_onehot is None else owner.is_onehot:
            masks = [image[channel] for channel in _applied_channels(image, owner.applied_labels)]
            if owner.independent:
                for mask in masks:
                    _keep_largest(owner, [mask], (mask > 0).cpu().numpy())
            elif masks:
                union = functools.reduce(Tensor.logical_or_, (mask == 1 for mask in masks))
                _keep_largest(owner, masks, union.cpu().numpy())
        elif len(image) > 1 and not owner.applied_labels:
            raise Unsupported("a label map has several channels")
        elif owner.applied_labels is None:
            labels = as_label_array(image[0])
            _keep_largest(owner, [image[0]], labels if owner.independent else labels != 0)
        else:
            is_applied = _is_any_of(labels := as_label_array(image[0]), _as_numbers(owner.applied_labels))
            _keep_largest(owner, [image[0]], labels * is_applied if owner.independent else is_applied)
        return wrap_like(image, img, image.dtype)


def _keep_largest(owner: Any, images: list[Tensor], labels: np.ndarray) -> None:
    """Set each image to 0 at the voxels of the smaller components of `labels`."""
    if box := bounding_box(labels):
        voxels = outside_largest(labels[box], owner.connectivity or labels.ndim, owner.num_components)
        for image in images:
            fill_voxels(image[box], voxels, 0)


class _RemoveSmallObjects(Postprocessor):
    def run(self, reporter: Reporter, owner: Any, /, img: Any) -> Any:
        image, min_voxels = _as_segmentation(img, owner.connectivity), _min_voxels(owner, img)
        if not owner.connectivity:
            raise Unsupported("its connectivity is None")
        labels = as_label_array(image)
        low, high = labels.min(), labels.max()
        if low == high:
            return img
        by_component = high <= 1 or not owner.independent_channels
        if low < 0 or (by_component and _channels_may_connect(labels, owner.connectivity)):
            raise Unsupported("a label is negative, or an object may reach into the next channel")
        cleaned = image.clone(memory_format=torch.contiguous_format)
        is_small = np.less_equal if removes_objects_of_min_size() else np.less
        for target, part in zip(cleaned, labels, strict=True) if by_component else [(cleaned, labels)]:
            if box := bounding_box(part):
                runs = Runs(label_components(part[box] != 0, owner.connectivity) if by_component else part[box])
                is_removed = is_small(runs.sizes(), min_voxels)
                is_removed[0] = False
                fill_voxels(target[box], runs.voxels(is_removed), 0)
        return convert_to_dst_type(cleaned, img)[0]


def _min_voxels(owner: Any, img: Any) -> float:
    if not owner.by_measure and owner.pixdim is None:
        return owner.min_size
    if isinstance(img, MetaTensor):
        volume = np.prod(np.array(img.pixdim))
    else:
        volume = 0 if owner.pixdim is None else np.prod(ensure_tuple_rep(owner.pixdim, img.ndim - 1))
    if not (owner.by_measure and volume):
        raise Unsupported("MONAI warns about its pixdim")
    return np.ceil(owner.min_size / volume)


@functools.cache
def removes_objects_of_min_size() -> bool:
    """Whether MONAI removes an object of exactly `min_size` voxels. It does since scikit-image 0.26."""
    if not stock_utils.has_morphology:  # MONAI's transform cannot run, so answer as it would with scikit-image
        return True
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # scikit-image has renamed the argument
        return not stock_utils.remove_small_objects(np.array([[1, 1, 0]]), 2).any()


class _FillHoles(Postprocessor):
    def run(self, reporter: Reporter, owner: Any, /, img: Any) -> Any:
        image = _as_segmentation(img, owner.connectivity)
        labels = as_label_array(image[0]) if len(image) == 1 else None
        if not (image.is_cpu and image.is_contiguous()):  # MONAI works on a NumPy copy of these
            image = image.clone(memory_format=torch.contiguous_format)
        connectivity = owner.connectivity or image.dim() - 1
        if labels is None:
            for channel in set(_applied_channels(image, owner.applied_labels)) - {0}:
                if box := bounding_box(mask := image[channel].bool().cpu().numpy()):
                    with torch.inference_mode():  # as in fill_voxels
                        image[channel][box] = torch.from_numpy(mask[box].copy())  # any value but 0 becomes 1
                    fill_voxels(image[channel][box], holes(mask[box], connectivity), 1)
            return wrap_like(image, img, image.dtype)
        labels = labels.copy()
        # One label can fill in another, so they go in MONAI's order, which is that of this set.
        for label in set(_as_numbers(owner.applied_labels or np.unique(Runs(labels).values))):
            if label != 0 and (box := bounding_box(mask := labels == label)):
                voxels = holes(mask[box], connectivity)
                labels[box][voxels] = label
                fill_voxels(image[0][box], voxels, label)
        return wrap_like(image, img, image.dtype)


def _as_segmentation(img: Any, connectivity: int | None) -> Tensor:
    image = as_plain_image(img)
    is_usual = connectivity is None or (type(connectivity) is int and 0 < connectivity < image.dim())
    if image.dim() not in (3, 4) or not is_usual:
        raise Unsupported(f"a {image.dim() - 1}D image with connectivity={connectivity!r}")
    return image


def _applied_channels(masks: Tensor, applied_labels: tuple[int, ...] | None) -> tuple[int, ...]:
    if applied_labels is None:
        return tuple(stock_utils.get_unique_labels(masks, is_onehot=True, discard=0))
    if missing := [label for label in applied_labels if not -len(masks) <= label < len(masks)]:
        raise IndexError(
            f"applied_labels has {missing}, but the one-hot image of shape {tuple(masks.shape)} has only "
            f"{len(masks)} channels; for one-hot masks, give the indices of channels"
        )
    return _as_numbers(applied_labels)


def _as_numbers(labels: Iterable[Any]) -> tuple[int, ...]:
    """Labels that were given as a tensor are tensors themselves, which NumPy does not compare by value."""
    return tuple(label.item() if hasattr(label, "item") else label for label in labels)


def _is_any_of(labels: np.ndarray, applied_labels: tuple[int, ...]) -> np.ndarray:
    """As `np.isin`, which would widen the labels, and takes as long as dozens of these comparisons."""
    found = np.zeros(labels.shape, bool)
    for label in applied_labels:
        found |= labels == label
    return found


def _channels_may_connect(masks: np.ndarray, connectivity: int) -> bool:
    """Whether an object could reach into the next channel, which to MONAI is a neighbour like any other."""
    return any(connectivity > 1 or np.logical_and(a, b).any() for a, b in itertools.pairwise(masks))


KEEP_LARGEST = _KeepLargestConnectedComponent("KeepLargestConnectedComponent")
REMOVE_SMALL = _RemoveSmallObjects("RemoveSmallObjects")
FILL_HOLES = _FillHoles("FillHoles")
