"""Intersection over union, from masks or label maps."""

from __future__ import annotations

from typing import Any

import torch
from monai.utils import MetricReduction
from torch import Tensor

from fastcore._compat import metrics as stock
from fastcore._ops.iou import iou_counts
from fastcore.metrics import _inputs


class MeanIoU(stock.MetricOverrides, stock.MeanIoU):
    """``monai.metrics.MeanIoU``: each class's intersection over union, counted in one pass over the masks.

    Call it with ``y_pred`` and ``y``, each of shape ``(batch, classes, *spatial)`` or a list of such samples. A call
    stores and returns the scores, of shape ``(batch, scored classes)``, and ``aggregate()`` reduces those of all ranks.

    Args:
        include_background: whether class 0 is scored.
        reduction: how ``aggregate()`` reduces the scores that are not NaN: ``"mean"``, ``"sum"``, ``"mean_batch"``,
            ``"sum_batch"``, ``"mean_channel"``, ``"sum_channel"`` or ``"none"``.
        get_not_nans: whether ``aggregate()`` also returns how many scores were not NaN.
        ignore_empty: whether a class that ``y`` lacks scores NaN. Otherwise it scores 1 if ``y_pred`` lacks it too,
            and 0 if not.
        ignore_index: the voxels that ``y`` gives this class are left out.
        num_classes: the number of classes, with the background. With it, ``y_pred``, ``y`` or both may be a label
            map of shape ``(batch, 1, *spatial)``.

    Example:
        >>> import torch
        >>> from fastcore.metrics import MeanIoU
        >>> MeanIoU(num_classes=3)(torch.tensor([[[0, 1, 1, 2]]]), torch.tensor([[[0, 1, 2, 2]]]))
        tensor([[1.0000, 0.5000, 0.5000]])
    """

    ignore_index: int | None = None
    num_classes: int | None = None

    def __init__(
        self,
        include_background: bool = True,
        reduction: MetricReduction | str = MetricReduction.MEAN,
        get_not_nans: bool = False,
        ignore_empty: bool = True,
        ignore_index: int | None = None,
        *,
        num_classes: int | None = None,
    ) -> None:
        super().__init__(include_background, reduction, get_not_nans, ignore_empty, **stock.newer_options(ignore_index))
        self.num_classes = _inputs.check_num_classes(num_classes)

    def _options_per_sample(self, y_pred: Any, y: Any, options: dict[str, Any]) -> None:
        _inputs.check_list_lengths(y_pred, y)

    def _score_batch(self, y_pred: Tensor, y: Tensor) -> Tensor:  # type: ignore[override]
        pair = _inputs.segmentation_pair(y_pred, y, self.num_classes, self.include_background, self.ignore_index)
        if not pair.labels.values.numel():
            return self._score_batch_with_monai(*_inputs.as_one_hot(pair, y_pred, y))
        both, predicted, labelled = iou_counts(pair).unbind(2)
        union = predicted + labelled - both
        if self.ignore_empty:
            scores = torch.where(labelled > 0, both / union, torch.nan)
        else:
            scores = torch.where(union > 0, both / union, 1.0)
        return scores.to(torch.float64 if torch.float64 in (y_pred.dtype, y.dtype) else torch.float32)
