"""The counts behind intersection over union. The C++ backend packs the masks into bits, and counts those."""

from __future__ import annotations

import torch
from torch import Tensor

from fastcore._ops.masks import SegmentationPair, check_label_maps, extension_samples
from fastcore._ops.select import extension, implementation, select, threads


def iou_counts(pair: SegmentationPair) -> Tensor:
    """Voxels both predicted and labelled, predicted, and labelled, in a tensor of shape (batch, classes, 3).

    Masks with values other than 0 and 1 give the sums of their product and of each.
    """
    return implementation("iou", select("iou", pair.labels.values.device)).count(pair.in_memory_order()[0])


def cpu_count(pair: SegmentationPair) -> Tensor:
    counts = pair.labels.values.new_empty((len(pair.labels.values), len(pair.classes), 3), dtype=torch.float64)
    for sample, out in zip(extension_samples(pair), counts, strict=True):
        if not extension().iou_count(sample, out, threads()):
            return reference_count(pair)  # it sums soft masks, and names a label map's wrong value
    return counts


def reference_count(pair: SegmentationPair) -> Tensor:
    check_label_maps(pair)
    pair = pair.map(lambda tensor: tensor.flatten(2))
    labels = pair.labels.values
    # On CPU the temporaries should stay in cache. Elsewhere each piece costs launches.
    step = max(1, (2**17 if labels.is_cpu else 2**24) // (len(labels) * len(pair.classes)))
    parts = [_count_voxels(pair, slice(start, start + step)) for start in range(0, labels.shape[2], step)]
    return torch.stack(parts).sum(0, dtype=torch.float32 if labels.is_mps else torch.float64)


def _count_voxels(pair: SegmentationPair, voxels: slice) -> Tensor:
    pair = pair.map(lambda tensor: tensor[:, :, voxels])
    prediction, labels = (side.masks(pair.classes) for side in (pair.prediction, pair.labels))
    dtype = torch.float64 if torch.float64 in (prediction.dtype, labels.dtype) else torch.float32
    prediction, labels = prediction.to(dtype), labels.to(dtype)
    if pair.keep is not None:
        prediction, labels = prediction * pair.keep, labels * pair.keep
    return torch.stack([(prediction * labels).sum(2), prediction.sum(2), labels.sum(2)], dim=2)
