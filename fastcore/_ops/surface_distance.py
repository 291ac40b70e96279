"""Exact Euclidean distances from each surface voxel of a mask to the nearest surface voxel of another.

A voxel belongs to a mask if its value is 1. It is on the surface if it shares a face with a voxel outside the mask, or
with the image's border.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fastcore._ops.masks import Segmentation, SegmentationPair, check_label_maps, extension_samples
from fastcore._ops.narrow import narrowest
from fastcore._ops.select import extension, implementation, select, threads


class SurfaceDistances(NamedTuple):
    """Of one class in one sample. The distances are float32, and there are none if either surface is empty."""

    predicted_voxels: int  # on the prediction's surface
    labelled_voxels: int
    from_prediction: np.ndarray
    from_labels: np.ndarray  # empty unless `symmetric`


def surface_distances(
    pair: SegmentationPair, spacings: Sequence[Sequence[float]], symmetric: bool, max_distances: Sequence[float]
) -> Iterator[list[SurfaceDistances]]:
    """For each sample in turn, a list with an item per class. The work is done on the CPU, wherever the tensors are.

    Args:
        pair: tensors with one to three spatial axes, none of them empty.
        spacings: for each sample, the voxels' length along each axis.
        symmetric: whether to measure from the labels' surface too.
        max_distances: for each class, a limit to which longer distances are cut. A low one shortens the search.
    """
    distances = implementation("surface", select("surface", torch.device("cpu"))).distances
    pair, order = pair.in_memory_order()
    for index, spacing in enumerate(spacings):
        sample = pair.map(operator.itemgetter(slice(index, index + 1)))
        if not sample.labels.values.is_cpu:
            sample = narrow_copy_on_cpu(sample)
        yield distances(sample, [spacing[axis] for axis in order], symmetric, max_distances)


def narrow_copy_on_cpu(pair: SegmentationPair) -> SegmentationPair:
    """Masks travel from their device as bool, and label maps in the narrowest dtype that holds them."""
    prediction, labels = (
        Segmentation((narrowest(values) if is_label_map else values == 1).cpu(), is_label_map)
        for values, is_label_map in (pair.prediction, pair.labels)
    )
    return pair._replace(
        prediction=prediction, labels=labels, keep=None if pair.keep is None else (pair.keep == 1).cpu()
    )


def cpu_distances(
    sample: SegmentationPair, spacing: Sequence[float], symmetric: bool, max_distances: Sequence[float]
) -> list[SurfaceDistances]:
    (tensors,), shape = extension_samples(sample), sample.labels.values.shape[2:]
    found = extension().surface_distances(tensors, shape, spacing, symmetric, max_distances, threads())
    if found is None:
        check_label_maps(sample)  # raises, and names the value
    counts, distances = found
    return list(map(SurfaceDistances, counts[::2], counts[1::2], distances[::2], distances[1::2]))


def reference_distances(
    sample: SegmentationPair, spacing: Sequence[float], symmetric: bool, max_distances: Sequence[float]
) -> list[SurfaceDistances]:
    check_label_maps(sample)
    results, none = [], np.empty(0, np.float32)
    for channel, (class_index, limit) in enumerate(zip(sample.classes, max_distances, strict=True)):
        masks = [
            values[0, 0].float() == class_index if is_label_map else values[0, channel] == 1
            for values, is_label_map in (sample.prediction, sample.labels)
        ]
        if sample.keep is not None:
            masks = [mask & (sample.keep[0, 0] == 1) for mask in masks]
        box = _bounding_box(masks[0] | masks[1])
        predicted, labelled = (_surface(mask[box]) for mask in masks)
        counts = int(predicted.sum()), int(labelled.sum())
        forward = _nearest(predicted, labelled, spacing, limit) if all(counts) else none
        backward = _nearest(labelled, predicted, spacing, limit) if all(counts) and symmetric else none
        results.append(SurfaceDistances(*counts, forward, backward))
    return results


def _occupied(mask: Tensor, axis: int) -> list[int]:
    """The positions along an axis at which the mask has a voxel."""
    return mask.movedim(axis, 0).unsqueeze(-1).flatten(1).any(1).nonzero()[:, 0].tolist()


def _bounding_box(mask: Tensor) -> tuple[slice, ...]:
    positions = [_occupied(mask, axis) or [0] for axis in range(mask.dim())]
    return tuple(slice(along[0], along[-1] + 1) for along in positions)


def _surface(mask: Tensor) -> Tensor:
    padded = torch.nn.functional.pad(mask, (1, 1) * mask.dim())
    interior = padded.clone()
    for axis in range(mask.dim()):
        interior &= padded.roll(1, axis) & padded.roll(-1, axis)
    return mask & ~interior[(slice(1, -1),) * mask.dim()]


def _nearest(queries: Tensor, targets: Tensor, spacing: Sequence[float], limit: float) -> np.ndarray:
    """A squared distance is a sum over the axes, so its minimum can be taken along one axis at a time."""
    squares = targets.new_full(targets.shape, math.inf, dtype=torch.float64).masked_fill(targets, 0)
    for axis, length in enumerate(spacing):
        positions = torch.arange(targets.shape[axis], dtype=torch.float64, device=targets.device)
        positions = positions.view(-1, *[1] * (targets.dim() - 1 - axis))
        least = torch.full_like(squares, math.inf)
        for position in _occupied(targets, axis):
            torch.minimum(least, squares.narrow(axis, position, 1) + ((positions - position) * length) ** 2, out=least)
        squares = least
    return squares[queries].sqrt().float().clamp(max=limit).numpy()
