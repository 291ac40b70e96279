"""The Dice metric, from masks, class indices or logits."""

from __future__ import annotations

from typing import Literal

import torch
from monai.utils import MetricReduction
from torch import Tensor

from fastcore._compat import metrics as stock
from fastcore._ops.dice_metric import dice_counts
from fastcore._ops.dice_metric.spec import ARGMAX, INDICES, MASKS, THRESHOLD
from fastcore._ops.select import select
from fastcore._ops.volume import check_device, plain


class DiceMetric(stock.MetricOverrides, stock.DiceMetric):
    """``monai.metrics.DiceMetric``, counted in one pass over the prediction.

    Call it with ``y_pred`` and ``y``, each of shape ``(batch, channels, *spatial)`` or a list of such samples. Each
    holds a mask per class, or one channel of class indices. A call stores and returns the scores, of shape
    ``(batch, classes)``, and ``aggregate()`` reduces all that are stored. In a process group it covers the cases of
    all ranks, and every rank must call it, even one that scored none.

    Args:
        include_background: whether class 0 is scored.
        reduction: how ``aggregate()`` reduces the scores that are not NaN: ``"mean"``, ``"sum"``, ``"mean_batch"``,
            ``"sum_batch"``, ``"mean_channel"``, ``"sum_channel"`` or ``"none"``.
        get_not_nans: whether ``aggregate()`` also returns how many scores were not NaN.
        ignore_empty: whether a class that ``y`` lacks scores NaN. Otherwise it scores 1 if ``y_pred`` lacks it too,
            and 0 if not.
        num_classes: the number of classes, with the background. Needed when ``y_pred`` holds class indices.
        return_with_label: with ``reduction="mean_batch"``, makes ``aggregate()`` return a dict. Give the classes'
            names as its keys, or ``True`` for ``"label_1"`` and so on.
        per_component: whether to score each connected component of ``y`` apart. This runs MONAI's code.
        ignore_index: the voxels that ``y`` gives this class are left out.
        from_logits: score the network's output as it is. ``"softmax"`` predicts the class with the largest logit,
            and ``"sigmoid"`` each channel whose logit is 0 or more. ``True`` is ``"softmax"`` for several channels
            and ``"sigmoid"`` for one.

    Example:
        >>> import torch
        >>> from fastcore.metrics import DiceMetric
        >>> logits = torch.tensor([[[2.0, 0.0, 0.0, 0.0], [0.0, 1.0, 1.0, 1.0]]])
        >>> metric = DiceMetric(include_background=False, from_logits=True)
        >>> metric(logits, torch.tensor([[[0, 0, 1, 1]]]))
        tensor([[0.8000]])
        >>> metric.aggregate()
        tensor([0.8000])
    """

    def __init__(
        self,
        include_background: bool = True,
        reduction: MetricReduction | str = MetricReduction.MEAN,
        get_not_nans: bool = False,
        ignore_empty: bool = True,
        num_classes: int | None = None,
        return_with_label: bool | list[str] = False,
        per_component: bool = False,
        ignore_index: int | None = None,
        *,
        from_logits: bool | Literal["sigmoid", "softmax"] = False,
    ) -> None:
        if from_logits not in (False, True, "sigmoid", "softmax"):
            raise ValueError(f"from_logits must be False, True, 'sigmoid' or 'softmax'; got {from_logits!r}")
        # MONAI's own code needs ignore_index only for per_component.
        newer = stock.newer_options(ignore_index if per_component else None, per_component)
        super().__init__(
            include_background, reduction, get_not_nans, ignore_empty, num_classes, return_with_label, **newer
        )
        self.per_component = per_component
        self.ignore_index = self.dice_helper.ignore_index = ignore_index
        self.from_logits = from_logits

    def _score_batch(self, y_pred: Tensor, y: Tensor) -> Tensor:  # type: ignore[override]
        y_pred, y = plain(y_pred, "y_pred"), plain(y, "y")
        if y_pred.dim() < 3:
            raise ValueError(f"y_pred should have at least 3 dimensions (batch, channel, spatial), got {y_pred.dim()}.")
        check_device(y_pred, "y_pred", y, "y")
        channels = y_pred.shape[1]
        classes = channels if self.num_classes is None else self.num_classes
        if not self.from_logits:
            encoding = INDICES if channels == 1 else MASKS
        elif self.from_logits == "sigmoid" or (self.from_logits is True and channels == 1):
            encoding = THRESHOLD
        elif channels > 1:
            encoding = ARGMAX
        else:
            raise ValueError("from_logits='softmax' needs two channels or more, but y_pred has one; use 'sigmoid'")
        if self.per_component:
            select("dice_metric", y.device, "per_component")  # raises if a compiled backend is forced
            return self._score_batch_with_monai(_discretize(y_pred, encoding), y)

        if encoding == THRESHOLD and channels == 1 and classes > 1:
            y_pred, encoding = _discretize(y_pred, encoding), INDICES  # the mask then names class 0 or 1
        counted_classes = classes if encoding == INDICES else channels
        # With one class, MONAI scores channel 1 of a tensor that has several.
        end_class = 2 if classes == 1 and max(channels, *y.shape[1:2]) > 1 else classes
        fits = y.dim() == y_pred.dim() and (len(y), *y.shape[2:]) == (len(y_pred), *y_pred.shape[2:])
        if not fits or classes < 1 or (encoding != INDICES and channels < classes) or 1 < y.shape[1] < end_class:
            raise ValueError(
                f"y has shape {tuple(y.shape)} but y_pred has shape {tuple(y_pred.shape)}; for {classes} classes, each "
                "needs one channel per class or one channel of class indices, over the same samples and voxels"
            )
        counted_classes = max(counted_classes, end_class)
        if y.shape[1] not in (1, counted_classes):
            select("dice_metric", y.device, "labels with another number of classes")
            return self._score_batch_with_monai(_discretize(y_pred, encoding), y)

        both, predicted, labelled = dice_counts(y_pred, y, encoding, counted_classes, self.ignore_index).unbind(2)
        score_if_empty = torch.nan if self.ignore_empty else (labelled + predicted <= 0).to(both.dtype)
        scores = torch.where(labelled > 0, 2 * both / (labelled + predicted), score_if_empty)
        first_class = int(end_class > classes or (classes > 1 and not self.include_background))
        dtype = torch.float64 if y.dtype == torch.float64 else torch.float32
        return scores[:, first_class:end_class].to(dtype).contiguous()


def _discretize(y_pred: Tensor, encoding: int) -> Tensor:
    """The masks that logits predict. Masks and class indices are returned as they are."""
    if encoding == ARGMAX:
        return torch.zeros_like(y_pred, dtype=torch.uint8).scatter_(1, y_pred.argmax(1, keepdim=True), 1)
    return (y_pred >= 0).to(torch.uint8) if encoding == THRESHOLD else y_pred
