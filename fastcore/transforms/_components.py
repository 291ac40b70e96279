"""Cleans a segmentation by its connected components."""

from __future__ import annotations

import itertools
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from monai.config import NdarrayOrTensor
from monai.data import MetaTensor
from monai.transforms.utils import get_unique_labels
from monai.utils import convert_to_dst_type, ensure_tuple_rep
from torch import Tensor

from fastcore._compat import post_transforms as stock
from fastcore.transforms._labelling import (
    Runs,
    as_label_array,
    bounding_box,
    fill_voxels,
    holes,
    label_components,
    outside_largest,
)
from fastcore.transforms._plain_image import as_plain_image, wrap_like


class KeepLargestConnectedComponent(stock.KeepLargestConnectedComponent):
    """MONAI's `KeepLargestConnectedComponent`: sets all but each label's largest components to 0, in place.

    Args:
        applied_labels: The labels, or the channels of one-hot masks, to clean. By default, all but 0.
        is_onehot: Whether the image has a mask in each channel. By default, whether it has several channels.
        independent: Whether each label has its own components. If not, those of their union count.
        connectivity: Along how many axes a neighbour may differ. By default all, so corners connect.
        num_components: How many components to keep.

    Example:
        >>> KeepLargestConnectedComponent()(torch.tensor([[[1, 1, 0, 1, 2]]])).tolist()
        [[[1, 1, 0, 0, 2]]]
    """

    _stock_class = stock.KeepLargestConnectedComponent

    def __call__(self, img: NdarrayOrTensor) -> NdarrayOrTensor:
        """Remove the smaller components.

        Args:
            img: A label map of shape (1, ...), or masks of shape (class, ...), in 2D or 3D.

        Returns:
            The cleaned image, as a tensor with the metadata of `img`.
        """
        image = _as_segmentation(img, self.connectivity)
        if image is None or self.num_components < 0:
            return super().__call__(img)
        if len(image) > 1 if self.is_onehot is None else self.is_onehot:
            self._clean_masks(image)
        elif (len(image) == 1 or self.applied_labels) and (labels := as_label_array(image[0])) is not None:
            if self.applied_labels is not None:
                is_applied = _is_any_of(labels, _as_numbers(self.applied_labels))
                self._clean([image[0]], labels * is_applied if self.independent else is_applied)
            else:
                self._clean([image[0]], labels if self.independent else labels != 0)
        else:
            return super().__call__(img)
        return wrap_like(image, img, image.dtype)

    def _clean_masks(self, image: Tensor) -> None:
        masks = [image[channel] for channel in _applied_channels(image, self.applied_labels)]
        if self.independent:
            for mask in masks:
                self._clean([mask], (mask > 0).cpu().numpy())
        elif masks:
            union = masks[0] == 1
            for mask in masks[1:]:
                union |= mask == 1
            self._clean(masks, union.cpu().numpy())

    def _clean(self, targets: list[Tensor], labels: np.ndarray) -> None:
        """Set each target to 0 at the voxels of the smaller components of `labels`."""
        if box := bounding_box(labels):
            voxels = outside_largest(labels[box], self.connectivity or labels.ndim, self.num_components)
            for target in targets:
                fill_voxels(target[box], voxels, 0)


class RemoveSmallObjects(stock.RemoveSmallObjects):
    """MONAI's `RemoveSmallObjects`: sets small objects to 0, in a copy of the image.

    In masks, an object is a connected component. In a label map with values above 1 it is a whole label, connected
    or not, unless `independent_channels` is False.

    Args:
        min_size: Smaller objects are removed. As in MONAI, so are those of this size, unless scikit-image is older
            than 0.26.
        connectivity: Along how many axes a neighbour may differ. The channel axis counts as one.
        independent_channels: If False, an object is a connected component of all that is above 0.
        by_measure: Whether `min_size` is an area or volume in the units of the spacing, and not a number of voxels.
        pixdim: The spacing, for an image that is not a MetaTensor.

    Example:
        >>> RemoveSmallObjects(min_size=2)(torch.tensor([[[1, 1, 1, 0, 1]]])).tolist()
        [[[1, 1, 1, 0, 0]]]
    """

    _stock_class = stock.RemoveSmallObjects

    def __call__(self, img: NdarrayOrTensor) -> NdarrayOrTensor:
        """Remove the small objects.

        Args:
            img: A label map of shape (1, ...), or masks of shape (class, ...), in 2D or 3D.

        Returns:
            An array or tensor with the shape, dtype and metadata of `img`.
        """
        image, min_voxels = _as_segmentation(img, self.connectivity), self._min_voxels(img)
        labels = None if image is None or min_voxels is None or not self.connectivity else as_label_array(image)
        if image is None or min_voxels is None or labels is None:
            return super().__call__(img)
        low, high = labels.min(), labels.max()
        if low == high:
            return img
        by_component = high <= 1 or not self.independent_channels
        if low < 0 or (by_component and _channels_may_connect(labels, self.connectivity)):
            return super().__call__(img)
        cleaned = image.clone(memory_format=torch.contiguous_format)
        is_small = np.less_equal if stock.removes_objects_of_min_size() else np.less
        for target, part in zip(cleaned, labels, strict=True) if by_component else [(cleaned, labels)]:
            if box := bounding_box(part):
                runs = Runs(label_components(part[box] != 0, self.connectivity) if by_component else part[box])
                is_removed = is_small(runs.sizes(), min_voxels)
                is_removed[0] = False
                fill_voxels(target[box], runs.voxels(is_removed), 0)
        return convert_to_dst_type(cleaned, img)[0]

    def _min_voxels(self, img: NdarrayOrTensor) -> float | None:
        """None where MONAI warns about the spacing."""
        if not self.by_measure:
            return self.min_size if self.pixdim is None else None
        if isinstance(img, MetaTensor):
            voxel_volume = np.prod(np.array(img.pixdim))
        else:
            voxel_volume = 0 if self.pixdim is None else np.prod(ensure_tuple_rep(self.pixdim, img.ndim - 1))
        return np.ceil(self.min_size / voxel_volume) if voxel_volume else None


class FillHoles(stock.FillHoles):
    """MONAI's `FillHoles`: gives a label to everything that it encloses, in place for contiguous CPU images.

    Args:
        applied_labels: The labels, or the channels of one-hot masks, whose holes to fill. By default, all but 0.
        connectivity: Along how many axes a step of a path out of a hole may go. By default all.

    Example:
        >>> FillHoles()(torch.tensor([[[1, 1, 1], [1, 0, 1], [1, 1, 1]]])).tolist()
        [[[1, 1, 1], [1, 1, 1], [1, 1, 1]]]
    """

    _stock_class = stock.FillHoles

    def __call__(self, img: NdarrayOrTensor) -> NdarrayOrTensor:
        """Fill the holes.

        Args:
            img: A label map of shape (1, ...), or masks of shape (class, ...), in 2D or 3D.

        Returns:
            The filled image, as a tensor with the metadata of `img`.
        """
        image = _as_segmentation(img, self.connectivity)
        labels = as_label_array(image[0]) if image is not None and len(image) == 1 else None
        if image is None or (labels is None and len(image) == 1):
            return super().__call__(img)
        if not (image.is_cpu and image.is_contiguous()):  # MONAI works on a NumPy copy of these
            image = image.clone(memory_format=torch.contiguous_format)
        connectivity = self.connectivity or image.dim() - 1
        if labels is None:
            for channel in set(_applied_channels(image, self.applied_labels)) - {0}:
                if box := bounding_box(mask := image[channel].bool().cpu().numpy()):
                    with torch.inference_mode():  # as in fill_voxels
                        image[channel][box] = torch.from_numpy(mask[box].copy())  # any value but 0 becomes 1
                    fill_voxels(image[channel][box], holes(mask[box], connectivity), 1)
            return wrap_like(image, img, image.dtype)
        labels = labels.copy()
        # One label can fill in another, so they go in MONAI's order, which is that of this set.
        for label in set(_as_numbers(self.applied_labels or np.unique(Runs(labels).values))):
            if label != 0 and (box := bounding_box(mask := labels == label)):
                voxels = holes(mask[box], connectivity)
                labels[box][voxels] = label
                fill_voxels(image[0][box], voxels, label)
        return wrap_like(image, img, image.dtype)


def _as_segmentation(img: NdarrayOrTensor, connectivity: int | None) -> Tensor | None:
    """The image as a plain tensor, or None if it or the connectivity is one for MONAI's code."""
    image = as_plain_image(img)
    if image is None or image.dim() not in (3, 4):
        return None
    return image if connectivity is None or (type(connectivity) is int and 0 < connectivity < image.dim()) else None


def _applied_channels(masks: Tensor, applied_labels: tuple[int, ...] | None) -> tuple[int, ...]:
    if applied_labels is None:
        return tuple(get_unique_labels(masks, is_onehot=True, discard=0))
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
