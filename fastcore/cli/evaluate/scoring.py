"""Scores one case, class by class."""

from __future__ import annotations

import math
import warnings
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import torch

from fastcore import metrics
from fastcore.cli import scans
from fastcore.cli.evaluate.matching import LabelMaps

Region = tuple[int, ...]  # the label values that make up one class: usually one


@dataclass(frozen=True)
class ClassScores:
    """The three scores are None if the label lacks the class."""

    dice: float | None
    hd95_mm: float | None
    surface_dice: float | None
    labelled_voxels: int
    predicted_voxels: int


def score_case(maps: LabelMaps, declared: Collection[Region], tolerance: float) -> dict[Region, ClassScores]:
    """The classes that occur in the label or the prediction. A value that no `declared` region has is a class too."""
    covered = {value for region in declared for value in region}
    values = [value for value in maps.values if (value,) in declared or value not in covered]
    # Files store x fastest, so the transposed arrays need no copy. In a single slice, every voxel would be a surface.
    axes = [axis for axis in (2, 1, 0) if axis != _flat_axis(maps.header.shape)]
    shape, spacing = [maps.header.shape[axis] for axis in axes], [maps.header.spacing[axis] for axis in axes]

    def score(pair: Iterable[np.ndarray], count: int) -> list[ClassScores]:
        y_pred, y = (torch.from_numpy(np.ascontiguousarray(each.T)).view(1, 1, *shape) for each in pair)
        return _score_classes(y_pred, y, count, spacing, tolerance)

    scores: dict[Region, ClassScores] = {}
    if values:
        numbered = (scans.number_labels(each, values) for each in (maps.prediction, maps.label))
        scores.update(zip([(value,) for value in values], score(numbered, len(values)), strict=True))
    for region in declared:
        if len(region) > 1:  # regions may overlap, so each takes a pass of its own
            masks = ((scans.number_labels(each, region) > 0).view(np.uint8) for each in (maps.prediction, maps.label))
            (scores[region],) = score(masks, 1)
    return {region: each for region, each in scores.items() if each.labelled_voxels or each.predicted_voxels}


def _flat_axis(shape: Sequence[int]) -> int | None:
    return next((axis for axis in (2, 1, 0) if shape[axis] == 1), None)


def _score_classes(
    y_pred: torch.Tensor, y: torch.Tensor, count: int, spacing: list[float], tolerance: float
) -> list[ClassScores]:
    """Of the classes from 1 to `count`, in label maps of shape (1, 1, *space)."""
    # Headers round the spacing, so a distance of one 1 mm voxel can be a little over 1 mm.
    thresholds = [tolerance * (1 + 1e-4)] * count
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "the (ground truth|prediction) of class")
        results = (
            metrics.DiceMetric(include_background=False, num_classes=count + 1)(y_pred, y),
            metrics.HausdorffDistanceMetric(percentile=95, num_classes=count + 1)(y_pred, y, spacing=spacing),
            metrics.SurfaceDiceMetric(thresholds, num_classes=count + 1)(y_pred, y, spacing=spacing),
        )
    scores = (torch.as_tensor(result)[0].tolist() for result in results)
    sizes = (torch.bincount(each.view(-1), minlength=count + 1)[1:].tolist() for each in (y, y_pred))
    # A missed class is infinitely far off. The scan's diagonal, which no distance exceeds, keeps the means finite.
    diagonal = math.hypot(*(size * length for size, length in zip(y.shape[2:], spacing, strict=True)))
    return [
        ClassScores(dice, min(hd95, diagonal), surface_dice, labelled, predicted)
        if labelled
        else ClassScores(None, None, None, 0, predicted)
        for dice, hd95, surface_dice, labelled, predicted in zip(*scores, *sizes, strict=True)
    ]
