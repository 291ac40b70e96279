"""The Dice metric, from masks, class indices or logits."""

from __future__ import annotations

from typing import Any, Literal

from monai.metrics import meandice as stock
from monai.utils import MetricReduction

from fastcore._compat.metrics import DropInMetric
from fastcore._targets.monai.metrics import DICE


class DiceMetric(DropInMetric, stock.DiceMetric):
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

    _target = DICE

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
        # Older releases lack these two, and MONAI's own code needs ignore_index only for per_component.
        newer: dict[str, Any] = {"per_component": True} if per_component else {}
        if per_component and ignore_index is not None:
            newer["ignore_index"] = ignore_index
        super().__init__(
            include_background, reduction, get_not_nans, ignore_empty, num_classes, return_with_label, **newer
        )
        self.per_component = per_component
        self.ignore_index = self.dice_helper.ignore_index = ignore_index
        self.from_logits = from_logits
