"""The metrics that compare the surfaces of a prediction and its labels."""

from __future__ import annotations

import math
import warnings
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fastcore._compat import releases
from fastcore._ops.masks import SegmentationPair
from fastcore._ops.select import select
from fastcore._ops.surface_distance import SurfaceDistances, surface_distances
from fastcore._targets.monai.metrics.base import Metric, pair_for, require_kernel
from fastcore._targets.monai.metrics.inputs import spacing_per_sample
from fastcore._targets.target import Reporter, Unsupported


class Surface(Metric):
    """Measures the distances between each class's two surfaces. A subclass turns them into a score."""

    stock_option = ""  # the flag, if there is one, that needs MONAI's code
    warns_by_channel = False  # whether MONAI's warnings count from the first scored class

    def search(self, metric: Any, pair: SegmentationPair) -> tuple[bool, list[float]]:
        """Whether to measure both ways, and for each class a distance beyond which the exact value changes nothing.

        Raises if an option is wrong, or does not fit the input.
        """
        raise NotImplementedError

    def score(self, metric: Any, distances: SurfaceDistances, channel: int) -> float:
        """The score of a class that is predicted or labelled. `channel` counts the scored classes."""
        raise NotImplementedError

    def run(self, reporter: Reporter, metric: Any, /, y_pred: Tensor, y: Tensor, **options: Any) -> Tensor:
        require_kernel(reporter, "surface", torch.device("cpu"))
        pair = pair_for(metric, y_pred, y)
        labels, search = pair.labels.values, self.search(metric, pair)
        spacings = spacing_per_sample(options.get("spacing"), labels)
        if reason := self._stock_reason(metric, labels):
            select("surface", labels.device, reason)  # raises if a compiled backend is forced
            raise Unsupported(reason)
        scores = [
            [self._score_or_warn(metric, distances, channel) for channel, distances in enumerate(sample)]
            for sample in surface_distances(pair, spacings, *search)
        ]
        return torch.tensor(scores, dtype=torch.float32, device=labels.device)

    def stock_for_drop_in(self, metric: Any, y_pred: Tensor, y: Tensor, **options: Any) -> Any:
        options["spacing"] = spacing_per_sample(options.get("spacing"), y_pred) or None
        return super().stock_for_drop_in(metric, y_pred, y, **options)

    def _stock_reason(self, metric: Any, labels: Tensor) -> str | None:
        if getattr(metric, self.stock_option, False):
            return self.stock_option
        if metric.distance_metric != "euclidean":
            return f"distance_metric={metric.distance_metric!r}"
        return f"tensors of shape {tuple(labels.shape)}" if labels.dim() > 5 or not labels.numel() else None

    def _score_or_warn(self, metric: Any, distances: SurfaceDistances, channel: int) -> float:
        for name, voxels in (("ground truth", distances.labelled_voxels), ("prediction", distances.predicted_voxels)):
            if not voxels and not _is_ignored(metric, channel):
                # The words are MONAI's, so that a program's warning filters still match.
                number = channel + (not (self.warns_by_channel or metric.include_background))
                warnings.warn(
                    f"the {name} of class {number} is all 0, this may result in nan/inf distance.", stacklevel=2
                )
        is_present = distances.predicted_voxels or distances.labelled_voxels
        return self.score(metric, distances, channel) if is_present else math.nan


class Hausdorff(Surface):
    def search(self, metric: Any, pair: SegmentationPair) -> tuple[bool, list[float]]:
        if metric.percentile is not None and not 0 <= metric.percentile <= 100:
            raise ValueError(f"percentile must be None or from 0 to 100; got {metric.percentile!r}")
        return not metric.directed, [math.inf] * len(pair.classes)

    def score(self, metric: Any, distances: SurfaceDistances, channel: int) -> float:
        percentile, takes_every = metric.percentile, releases.HAUSDORFF_TAKES_EVERY_PERCENTILE
        if _is_ignored(metric, channel):
            return math.nan
        if not len(distances.from_prediction):
            return math.nan if percentile and not takes_every else math.inf
        directions = [distances.from_prediction] + [distances.from_labels] * (not metric.directed)
        if percentile is None or not (percentile or takes_every):
            return max(float(values.max()) for values in directions)
        return max(_quantile(values, float(percentile) / 100) for values in directions)


class SurfaceDistance(Surface):
    stock_option, warns_by_channel = "per_component", True

    def search(self, metric: Any, pair: SegmentationPair) -> tuple[bool, list[float]]:
        return bool(metric.symmetric), [math.inf] * len(pair.classes)

    def score(self, metric: Any, distances: SurfaceDistances, channel: int) -> float:
        values = np.concatenate([distances.from_prediction, distances.from_labels])
        return float(values.mean(dtype=np.float64)) if len(values) else math.inf


class SurfaceDice(Surface):
    stock_option = "use_subvoxels"

    def search(self, metric: Any, pair: SegmentationPair) -> tuple[bool, list[float]]:
        thresholds = metric.class_thresholds
        if (axes := pair.labels.values.dim() - 2) not in (2, 3):
            raise ValueError(f"surface Dice needs two or three spatial axes after (batch, channel); got {axes}")
        if len(thresholds) != len(pair.classes):
            raise ValueError(
                f"class_thresholds has {len(thresholds)} values, but {len(pair.classes)} classes are scored "
                f"with include_background={metric.include_background}; give one for each"
            )
        if not all(0 <= threshold < math.inf for threshold in thresholds):
            raise ValueError(f"class_thresholds must be finite and 0 or more; got {thresholds!r}")
        # Any limit will do that is above the threshold in float32.
        return True, [float(threshold) * 1.001 + 1e-30 for threshold in thresholds]

    def score(self, metric: Any, distances: SurfaceDistances, channel: int) -> float:
        threshold = np.float32(metric.class_thresholds[channel])  # as torch compares, which decides a tie
        near = np.count_nonzero(distances.from_prediction <= threshold)
        near += np.count_nonzero(distances.from_labels <= threshold)
        return int(near) / (distances.predicted_voxels + distances.labelled_voxels)


def _is_ignored(metric: Any, channel: int) -> bool:
    return channel + (not metric.include_background) == getattr(metric, "ignore_index", None)


def _quantile(values: np.ndarray, quantile: float) -> float:
    """`torch.quantile` without its sort. The rank is rounded to float32 as it is there, which shifts the result."""
    rank = min(float(np.float32(quantile) * np.float32(len(values) - 1)), len(values) - 1)
    below = int(rank)
    values = np.partition(values, below)
    low = float(values[below])
    return low + (rank - below) * (float(values[below + 1 :].min()) - low) if rank > below else low
