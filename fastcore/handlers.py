"""MONAI's metric handlers for ignite engines, computed by fastcore's metrics. Only creating one needs ignite."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Literal

from monai.handlers import hausdorff_distance, mean_dice, surface_distance
from monai.utils import MetricReduction

from fastcore import metrics

__all__ = ["HausdorffDistance", "MeanDice", "SurfaceDistance"]


def _identity(output: Any) -> Any:
    return output


class MeanDice(mean_dice.MeanDice):
    """``monai.handlers.MeanDice``, computed by ``fastcore.metrics.DiceMetric``.

    Args:
        include_background: whether class 0 is scored.
        reduction: how the scores that are not NaN are reduced: ``"mean"``, ``"sum"``, ``"mean_batch"``,
            ``"sum_batch"``, ``"mean_channel"``, ``"sum_channel"`` or ``"none"``.
        num_classes: the number of classes, with the background. Needed when ``y_pred`` holds class indices.
        output_transform: takes ``engine.state.output`` and returns ``(y_pred, y)``, each of shape
            ``(batch, channels, *spatial)`` or a list of samples. Usually ``from_engine(["pred", "label"])``.
        save_details: whether to put each case's scores in ``engine.state.metric_details``.
        return_with_label: with ``reduction="mean_batch"``, makes the result a dict. Give the classes' names as its
            keys, or ``True`` for ``"label_1"`` and so on.
        from_logits: score the network's output as it is. ``"softmax"`` predicts the class with the largest logit,
            and ``"sigmoid"`` each channel whose logit is 0 or more. ``True`` is ``"softmax"`` for several channels
            and ``"sigmoid"`` for one.

    Example:
        >>> import torch
        >>> from ignite.engine import Engine
        >>> from fastcore.handlers import MeanDice
        >>> y_pred, y = torch.zeros(2, 1, 1, 8, 8)
        >>> y_pred[..., 2:4, 2:8], y[..., 2:4, 2:4] = 1, 1
        >>> engine = Engine(lambda engine, batch: batch)
        >>> MeanDice(include_background=False, num_classes=2).attach(engine, "score")
        >>> engine.run([(y_pred, y)]).metrics["score"]
        0.5
    """

    def __init__(
        self,
        include_background: bool = True,
        reduction: MetricReduction | str = MetricReduction.MEAN,
        num_classes: int | None = None,
        output_transform: Callable = _identity,
        save_details: bool = True,
        return_with_label: bool | list[str] = False,
        *,
        from_logits: bool | Literal["sigmoid", "softmax"] = False,
    ) -> None:
        super().__init__(include_background, reduction, num_classes, output_transform, save_details, return_with_label)
        self.metric_fn = metrics.DiceMetric(
            include_background,
            reduction,
            num_classes=num_classes,
            return_with_label=return_with_label,
            from_logits=from_logits,
        )


class HausdorffDistance(hausdorff_distance.HausdorffDistance):
    """``monai.handlers.HausdorffDistance``, computed by ``fastcore.metrics.HausdorffDistanceMetric``, in voxels.

    Args:
        include_background: whether class 0 is scored.
        distance_metric: ``"euclidean"``; or ``"chessboard"`` or ``"taxicab"``, which run MONAI's code.
        percentile: from 0 to 100, the percentile of each direction's distances to take in place of the longest.
        directed: whether to measure only from the prediction to the labels. Otherwise the larger direction counts.
        reduction: how the scores that are not NaN are reduced: ``"mean"``, ``"sum"``, ``"mean_batch"``,
            ``"sum_batch"``, ``"mean_channel"``, ``"sum_channel"`` or ``"none"``.
        output_transform: takes ``engine.state.output`` and returns ``(y_pred, y)``, each of shape
            ``(batch, channels, *spatial)`` or a list of samples. Usually ``from_engine(["pred", "label"])``.
        save_details: whether to put each case's scores in ``engine.state.metric_details``.
        num_classes: the number of classes, with the background. With it, ``y_pred``, ``y`` or both may be a label
            map of shape ``(batch, 1, *spatial)``.

    Example:
        >>> import torch
        >>> from ignite.engine import Engine
        >>> from fastcore.handlers import HausdorffDistance
        >>> y_pred, y = torch.zeros(2, 1, 1, 8, 8)
        >>> y_pred[..., 2:4, 2:8], y[..., 2:4, 2:4] = 1, 1
        >>> engine = Engine(lambda engine, batch: batch)
        >>> HausdorffDistance(num_classes=2).attach(engine, "score")
        >>> engine.run([(y_pred, y)]).metrics["score"]
        4.0
    """

    def __init__(
        self,
        include_background: bool = False,
        distance_metric: str = "euclidean",
        percentile: float | None = None,
        directed: bool = False,
        reduction: MetricReduction | str = MetricReduction.MEAN,
        output_transform: Callable = _identity,
        save_details: bool = True,
        *,
        num_classes: int | None = None,
    ) -> None:
        options = (include_background, distance_metric, percentile, directed, reduction)
        super().__init__(*options, output_transform, save_details)
        self.metric_fn = metrics.HausdorffDistanceMetric(*options, num_classes=num_classes)


class SurfaceDistance(surface_distance.SurfaceDistance):
    """``monai.handlers.SurfaceDistance``, computed by ``fastcore.metrics.SurfaceDistanceMetric``, in voxels.

    Args:
        include_background: whether class 0 is scored.
        symmetric: whether the mean also covers the distances from the labels' surface to the prediction's.
        distance_metric: ``"euclidean"``; or ``"chessboard"`` or ``"taxicab"``, which run MONAI's code.
        reduction: how the scores that are not NaN are reduced: ``"mean"``, ``"sum"``, ``"mean_batch"``,
            ``"sum_batch"``, ``"mean_channel"``, ``"sum_channel"`` or ``"none"``.
        output_transform: takes ``engine.state.output`` and returns ``(y_pred, y)``, each of shape
            ``(batch, channels, *spatial)`` or a list of samples. Usually ``from_engine(["pred", "label"])``.
        save_details: whether to put each case's scores in ``engine.state.metric_details``.
        num_classes: the number of classes, with the background. With it, ``y_pred``, ``y`` or both may be a label
            map of shape ``(batch, 1, *spatial)``.

    Example:
        >>> import torch
        >>> from ignite.engine import Engine
        >>> from fastcore.handlers import SurfaceDistance
        >>> y_pred, y = torch.zeros(2, 1, 1, 8, 8)
        >>> y_pred[..., 2:4, 2:8], y[..., 2:4, 2:4] = 1, 1
        >>> engine = Engine(lambda engine, batch: batch)
        >>> SurfaceDistance(symmetric=True, num_classes=2).attach(engine, "score")
        >>> engine.run([(y_pred, y)]).metrics["score"]
        1.25
    """

    def __init__(
        self,
        include_background: bool = False,
        symmetric: bool = False,
        distance_metric: str = "euclidean",
        reduction: MetricReduction | str = MetricReduction.MEAN,
        output_transform: Callable = _identity,
        save_details: bool = True,
        *,
        num_classes: int | None = None,
    ) -> None:
        options = (include_background, symmetric, distance_metric, reduction)
        super().__init__(*options, output_transform, save_details)
        self.metric_fn = metrics.SurfaceDistanceMetric(*options, num_classes=num_classes)
