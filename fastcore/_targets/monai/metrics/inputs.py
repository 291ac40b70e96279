"""Checks the tensors and the spacing that the IoU and surface metrics are called with."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fastcore._ops.masks import Segmentation, SegmentationPair, check_label_maps
from fastcore._ops.volume import READABLE, check_device, plain


def segmentation_pair(
    y_pred: Tensor, y: Tensor, num_classes: int | None, include_background: bool, ignore_index: int | None
) -> SegmentationPair:
    """Check the shapes, tell label maps from masks, and leave out what is not scored."""
    y_pred, y = _real_tensor(y_pred, "y_pred"), _real_tensor(y, "y")
    check_device(y_pred, "y_pred", y, "y")
    shapes = f"y_pred has shape {tuple(y_pred.shape)} and y has shape {tuple(y.shape)}"
    if min(y_pred.dim(), y.dim()) < 3:
        raise ValueError(f"{shapes}, but each needs at least 3 dimensions: (batch, channel, *spatial)")
    if (len(y_pred), *y_pred.shape[2:]) != (len(y), *y.shape[2:]):
        raise ValueError(f"{shapes}, but they must cover the same samples and voxels")
    if num_classes is not None and not {y_pred.shape[1], y.shape[1]} <= {1, num_classes}:
        raise ValueError(
            f"{shapes}, but with num_classes={num_classes} each needs {num_classes} channels of masks or one channel "
            "of class indices"
        )

    sides, scored = [], []
    for tensor in (y_pred, y):
        classes = num_classes or tensor.shape[1]
        first_class = int(classes > 1 and not include_background)  # as in MONAI, a lone channel is always scored
        is_label_map = tensor.shape[1] < classes
        sides.append(Segmentation(tensor if is_label_map else tensor[:, first_class:], is_label_map))
        scored.append(range(first_class, classes))
    if len(scored[0]) != len(scored[1]):
        raise ValueError(
            f"{shapes}, but they need the same number of channels. If one is a label map, give the metric num_classes"
        )
    keep = None if ignore_index is None else _voxels_to_keep(y, ignore_index)
    return SegmentationPair(sides[0], sides[1], scored[1], ignore_index, keep)


def as_one_hot(pair: SegmentationPair, y_pred: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    """The tensors that `pair` was made from, with label maps turned into the masks that MONAI's code needs."""
    check_label_maps(pair)
    y_pred, y = (
        side.masks(range(pair.classes.stop)).to(torch.uint8) if side.is_label_map else given
        for side, given in ((pair.prediction, y_pred), (pair.labels, y))
    )
    return y_pred, y


def spacing_array(spacing: Any) -> np.ndarray:
    """A number, or numbers in any nesting of sequences, arrays and tensors, as an array of lengths."""
    try:
        array = np.array(_as_lists(spacing))
    except ValueError as error:
        raise ValueError(f"spacing must have the same number of values for each sample; got {spacing!r}") from error
    if array.dtype.kind not in "iuf" or not (np.isfinite(array) & (array != 0)).all():
        raise ValueError(f"spacing must hold finite numbers other than 0, the voxels' lengths; got {spacing!r}")
    return np.abs(array.astype(np.float64))  # an affine's diagonal may be negative


def spacing_per_sample(spacing: Any, batch: Tensor) -> list[list[float]]:
    batch_size, spatial_dims = len(batch), batch.dim() - 2
    array = spacing_array(1.0 if spacing is None else spacing)
    if array.shape not in ((), (spatial_dims,), (batch_size, spatial_dims)):
        raise ValueError(
            f"spacing must be one number, {spatial_dims} numbers (one per spatial axis), or {spatial_dims} numbers for "
            f"each of the batch's {batch_size} samples; got {spacing!r}"
        )
    return np.broadcast_to(array, (batch_size, spatial_dims)).tolist()


def _as_lists(value: Any) -> Any:
    if isinstance(value, (Tensor, np.ndarray)):
        return value.tolist()
    return [_as_lists(item) for item in value] if isinstance(value, Sequence) and not isinstance(value, str) else value


def _real_tensor(tensor: Tensor, name: str) -> Tensor:
    tensor = plain(tensor, name)
    if tensor.is_complex():
        raise TypeError(f"{name} must hold real numbers; got {tensor.dtype}")
    return tensor if tensor.dtype in READABLE else tensor.float()  # such as uint16, which few of torch's ops take


def _voxels_to_keep(y: Tensor, ignore_index: int) -> Tensor:
    """MONAI's rule. An index that has no channel marks the voxels that are in no mask."""
    if y.shape[1] == 1:
        return y.float() != ignore_index  # in uint8, -1 would equal 255
    if 0 <= ignore_index < y.shape[1]:
        return 1 - y[:, ignore_index : ignore_index + 1].to(torch.promote_types(y.dtype, torch.float32))
    return y.amax(1, keepdim=True) > 0
