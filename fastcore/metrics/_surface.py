"""The metrics that compare the surfaces of a prediction and its labels."""

from __future__ import annotations

import math
import warnings
from abc import abstractmethod
from typing import Any

import numpy as np
import torch
from monai.utils import MetricReduction
from torch import Tensor

from fastcore._compat import metrics as stock
from fastcore._compat import releases
from fastcore._ops.masks import SegmentationPair
from fastcore._ops.select import select
from fastcore._ops.surface_distance import SurfaceDistances, surface_distances
from fastcore.metrics import _inputs


class SurfaceMetric(stock.MetricOverrides):
    """Measures the distances between each class's two surfaces. A subclass turns them into a score."""

    include_background: bool
    distance_metric: str
    ignore_index: int | None = None
    num_classes: int | None = None
    _score_if_one_is_empty = math.inf

    @abstractmethod
    def _score(self, distances: SurfaceDistances, channel: int) -> float:
        """The score of a class that is both predicted and labelled. `channel` counts the scored classes."""

    def _is_symmetric(self) -> bool:
        return True

    def _check_options(self, pair: SegmentationPair) -> None:
        """Raise if an option is wrong, or does not fit the input. Options are attributes, so they may have changed."""

    def _max_distances(self, classes: int) -> list[float]:
        """For each class, a distance beyond which the exact value cannot change the score."""
        return [math.inf] * classes

    def _fallback_reason(self) -> str | None:
        """The option, if any, that needs MONAI's code."""
        return None if self.distance_metric == "euclidean" else f"distance_metric={self.distance_metric!r}"

    def _options_per_sample(self, y_pred: Any, y: Any, options: dict[str, Any]) -> list[dict[str, Any]] | None:
        _inputs.check_list_lengths(y_pred, y)
        if options.get("spacing") is None:
            return None
        spacing = _inputs.spacing_array(options["spacing"])
        if spacing.ndim < 2 or len(spacing) == 1:
            return None
        if len(spacing) != len(y):
            raise ValueError(f"spacing has {len(spacing)} rows but there are {len(y)} samples; give one row for each")
        return [options | {"spacing": row} for row in spacing.tolist()]

    def _score_batch(self, y_pred: Tensor, y: Tensor, **options: Any) -> Tensor:
        pair = _inputs.segmentation_pair(y_pred, y, self.num_classes, self.include_background, self.ignore_index)
        labels, classes = pair.labels.values, len(pair.classes)
        spacings = _inputs.spacing_per_sample(options.get("spacing"), len(labels), labels.dim() - 2)
        self._check_options(pair)
        odd_shape = f"tensors of shape {tuple(labels.shape)}" if labels.dim() > 5 or not labels.numel() else None
        if fallback_reason := self._fallback_reason() or odd_shape:
            select("surface", labels.device, fallback_reason)  # raises if a compiled backend is forced
            return self._score_batch_with_monai(*_inputs.as_one_hot(pair, y_pred, y), spacing=spacings or None)
        scores = [
            [self._score_or_warn(distances, channel) for channel, distances in enumerate(sample)]
            for sample in surface_distances(pair, spacings, self._is_symmetric(), self._max_distances(classes))
        ]
        return torch.tensor(scores, dtype=torch.float32, device=labels.device)

    def _class_index(self, channel: int) -> int:
        return channel + (not self.include_background)

    def _class_number_in_warnings(self, channel: int) -> int:
        return self._class_index(channel)

    def _score_or_warn(self, distances: SurfaceDistances, channel: int) -> float:
        if distances.predicted_voxels and distances.labelled_voxels:
            return self._score(distances, channel)
        for name, voxels in (("ground truth", distances.labelled_voxels), ("prediction", distances.predicted_voxels)):
            if not voxels and self._class_index(channel) != self.ignore_index:
                # The words are MONAI's, so that a program's warning filters still match.
                number = self._class_number_in_warnings(channel)
                warnings.warn(
                    f"the {name} of class {number} is all 0, this may result in nan/inf distance.", stacklevel=2
                )
        return self._score_if_one_is_empty if distances.predicted_voxels or distances.labelled_voxels else math.nan


class HausdorffDistanceMetric(SurfaceMetric, stock.HausdorffDistanceMetric):
    """``monai.metrics.HausdorffDistanceMetric``: the longest distance from one surface to the other, or a percentile.

    Call it with ``y_pred`` and ``y``, each of shape ``(batch, classes, *spatial)`` or a list of such samples, and
    optionally with ``spacing=``: the voxels' length as one number, one per axis, or one per sample and axis. A call
    stores and returns the scores, of shape ``(batch, scored classes)``, and ``aggregate()`` reduces those of all ranks.
    A class scores infinity if one of ``y_pred`` and ``y`` lacks it, and NaN if both do.

    Args:
        include_background: whether class 0 is scored.
        distance_metric: ``"euclidean"``; or ``"chessboard"`` or ``"taxicab"``, which run MONAI's code.
        percentile: from 0 to 100, the percentile of each direction's distances to take in place of the longest.
        directed: whether to measure only from the prediction to the labels. Otherwise the larger direction counts.
        reduction: how ``aggregate()`` reduces the scores that are not NaN: ``"mean"``, ``"sum"``, ``"mean_batch"``,
            ``"sum_batch"``, ``"mean_channel"``, ``"sum_channel"`` or ``"none"``.
        get_not_nans: whether ``aggregate()`` also returns how many scores were not NaN.
        ignore_index: the voxels that ``y`` gives this class are left out.
        num_classes: the number of classes, with the background. With it, ``y_pred``, ``y`` or both may be a label
            map of shape ``(batch, 1, *spatial)``.

    Example:
        >>> import torch
        >>> from fastcore.metrics import HausdorffDistanceMetric
        >>> y_pred, y = torch.zeros(2, 1, 1, 8, 8)
        >>> y_pred[..., 2:4, 2:6], y[..., 2:4, 2:4] = 1, 1
        >>> HausdorffDistanceMetric(percentile=95, num_classes=2)(y_pred, y, spacing=(1.0, 1.5))
        tensor([[3.]])
    """

    def __init__(
        self,
        include_background: bool = False,
        distance_metric: str = "euclidean",
        percentile: float | None = None,
        directed: bool = False,
        reduction: MetricReduction | str = MetricReduction.MEAN,
        get_not_nans: bool = False,
        ignore_index: int | None = None,
        *,
        num_classes: int | None = None,
    ) -> None:
        newer = stock.newer_options(ignore_index)
        super().__init__(include_background, distance_metric, percentile, directed, reduction, get_not_nans, **newer)
        self.num_classes = _inputs.check_num_classes(num_classes)

    def _is_symmetric(self) -> bool:
        return not self.directed

    def _check_options(self, pair: SegmentationPair) -> None:
        if self.percentile is not None and not 0 <= self.percentile <= 100:
            raise ValueError(f"percentile must be None or from 0 to 100; got {self.percentile!r}")

    def _score_or_warn(self, distances: SurfaceDistances, channel: int) -> float:
        is_ignored = self._class_index(channel) == self.ignore_index
        score = math.nan if is_ignored else super()._score_or_warn(distances, channel)
        is_lost = score == math.inf and self.percentile and not releases.HAUSDORFF_TAKES_EVERY_PERCENTILE
        return math.nan if is_lost else score

    def _score(self, distances: SurfaceDistances, channel: int) -> float:
        directions = [distances.from_prediction] + [distances.from_labels] * self._is_symmetric()
        if self.percentile is None or not (self.percentile or releases.HAUSDORFF_TAKES_EVERY_PERCENTILE):
            return max(float(values.max()) for values in directions)
        return max(_quantile(values, float(self.percentile) / 100) for values in directions)


class SurfaceDistanceMetric(SurfaceMetric, stock.SurfaceDistanceMetric):
    """``monai.metrics.SurfaceDistanceMetric``: the mean distance from the prediction's surface to that of the labels.

    Call it with ``y_pred`` and ``y``, each of shape ``(batch, classes, *spatial)`` or a list of such samples, and
    optionally with ``spacing=``: the voxels' length as one number, one per axis, or one per sample and axis. A call
    stores and returns the scores, of shape ``(batch, scored classes)``, and ``aggregate()`` reduces those of all ranks.
    A class scores infinity if one of ``y_pred`` and ``y`` lacks it, and NaN if both do.

    Args:
        include_background: whether class 0 is scored.
        symmetric: whether the mean also covers the distances from the labels' surface to the prediction's.
        distance_metric: ``"euclidean"``; or ``"chessboard"`` or ``"taxicab"``, which run MONAI's code.
        reduction: how ``aggregate()`` reduces the scores that are not NaN: ``"mean"``, ``"sum"``, ``"mean_batch"``,
            ``"sum_batch"``, ``"mean_channel"``, ``"sum_channel"`` or ``"none"``.
        get_not_nans: whether ``aggregate()`` also returns how many scores were not NaN.
        ignore_index: the voxels that ``y`` gives this class are left out.
        per_component: whether to score each connected component of ``y`` apart. This runs MONAI's code.
        num_classes: the number of classes, with the background. With it, ``y_pred``, ``y`` or both may be a label
            map of shape ``(batch, 1, *spatial)``.

    Example:
        >>> import torch
        >>> from fastcore.metrics import SurfaceDistanceMetric
        >>> y_pred, y = torch.zeros(2, 1, 1, 8, 8)
        >>> y_pred[..., 2:4, 2:6], y[..., 2:4, 2:4] = 1, 1
        >>> SurfaceDistanceMetric(symmetric=True, num_classes=2)(y_pred, y)
        tensor([[0.5000]])
    """

    per_component = False

    def __init__(
        self,
        include_background: bool = False,
        symmetric: bool = False,
        distance_metric: str = "euclidean",
        reduction: MetricReduction | str = MetricReduction.MEAN,
        get_not_nans: bool = False,
        ignore_index: int | None = None,
        per_component: bool = False,
        *,
        num_classes: int | None = None,
    ) -> None:
        newer = stock.newer_options(ignore_index, per_component)
        super().__init__(include_background, symmetric, distance_metric, reduction, get_not_nans, **newer)
        self.num_classes = _inputs.check_num_classes(num_classes)

    def _is_symmetric(self) -> bool:
        return bool(self.symmetric)

    def _fallback_reason(self) -> str | None:
        return "per_component" if self.per_component else super()._fallback_reason()

    def _class_number_in_warnings(self, channel: int) -> int:
        return channel  # in this metric alone, MONAI counts from the first scored class

    def _score(self, distances: SurfaceDistances, channel: int) -> float:
        return float(np.concatenate([distances.from_prediction, distances.from_labels]).mean(dtype=np.float64))


class SurfaceDiceMetric(SurfaceMetric, stock.SurfaceDiceMetric):
    """``monai.metrics.SurfaceDiceMetric``: the share of both surfaces' voxels that lie near the other surface.

    Call it with ``y_pred`` and ``y``, each of shape ``(batch, classes, *spatial)`` or a list of such samples, and
    optionally with ``spacing=``: the voxels' length as one number, one per axis, or one per sample and axis. A call
    stores and returns the scores, of shape ``(batch, scored classes)``, and ``aggregate()`` reduces those of all ranks.
    A class scores 0 if one of ``y_pred`` and ``y`` lacks it, and NaN if both do.

    Args:
        class_thresholds: for each scored class, the longest distance that counts as near, in the unit of ``spacing``.
        include_background: whether class 0 is scored.
        distance_metric: ``"euclidean"``; or ``"chessboard"`` or ``"taxicab"``, which run MONAI's code.
        reduction: how ``aggregate()`` reduces the scores that are not NaN: ``"mean"``, ``"sum"``, ``"mean_batch"``,
            ``"sum_batch"``, ``"mean_channel"``, ``"sum_channel"`` or ``"none"``.
        get_not_nans: whether ``aggregate()`` also returns how many scores were not NaN.
        use_subvoxels: whether to weigh the surfaces by their area between the voxels. This runs MONAI's code.
        ignore_index: the voxels that ``y`` gives this class are left out.
        num_classes: the number of classes, with the background. With it, ``y_pred``, ``y`` or both may be a label
            map of shape ``(batch, 1, *spatial)``.

    Example:
        >>> import torch
        >>> from fastcore.metrics import SurfaceDiceMetric
        >>> y_pred, y = torch.zeros(2, 1, 1, 8, 8)
        >>> y_pred[..., 2:4, 2:6], y[..., 2:4, 2:4] = 1, 1
        >>> SurfaceDiceMetric(class_thresholds=[1.0], num_classes=2)(y_pred, y)
        tensor([[0.8333]])
    """

    _score_if_one_is_empty = 0.0

    def __init__(
        self,
        class_thresholds: list[float],
        include_background: bool = False,
        distance_metric: str = "euclidean",
        reduction: MetricReduction | str = MetricReduction.MEAN,
        get_not_nans: bool = False,
        use_subvoxels: bool = False,
        ignore_index: int | None = None,
        *,
        num_classes: int | None = None,
    ) -> None:
        newer = stock.newer_options(ignore_index)
        super().__init__(
            class_thresholds, include_background, distance_metric, reduction, get_not_nans, use_subvoxels, **newer
        )
        self.num_classes = _inputs.check_num_classes(num_classes)

    def _fallback_reason(self) -> str | None:
        return "use_subvoxels" if self.use_subvoxels else super()._fallback_reason()

    def _check_options(self, pair: SegmentationPair) -> None:
        if (axes := pair.labels.values.dim() - 2) not in (2, 3):
            raise ValueError(f"surface Dice needs two or three spatial axes after (batch, channel); got {axes}")
        if len(self.class_thresholds) != len(pair.classes):
            raise ValueError(
                f"class_thresholds has {len(self.class_thresholds)} values, but {len(pair.classes)} classes are scored "
                f"with include_background={self.include_background}; give one for each"
            )
        if not all(0 <= threshold < math.inf for threshold in self.class_thresholds):
            raise ValueError(f"class_thresholds must be finite and 0 or more; got {self.class_thresholds!r}")

    def _max_distances(self, classes: int) -> list[float]:
        # Any limit will do that is above the threshold in float32.
        return [float(threshold) * 1.001 + 1e-30 for threshold in self.class_thresholds]

    def _score(self, distances: SurfaceDistances, channel: int) -> float:
        threshold = np.float32(self.class_thresholds[channel])  # as torch compares, which decides a tie
        near = np.count_nonzero(distances.from_prediction <= threshold)
        near += np.count_nonzero(distances.from_labels <= threshold)
        return int(near) / (distances.predicted_voxels + distances.labelled_voxels)


def _quantile(values: np.ndarray, quantile: float) -> float:
    """`torch.quantile` without its sort. The rank is rounded to float32 as it is there, which shifts the result."""
    rank = min(float(np.float32(quantile) * np.float32(len(values) - 1)), len(values) - 1)
    below = int(rank)
    values = np.partition(values, below)
    low = float(values[below])
    return low + (rank - below) * (float(values[below + 1 :].min()) - low) if rank > below else low
