"""Intersection over union, from masks or label maps."""

from __future__ import annotations

from monai.metrics import meaniou as stock
from monai.utils import MetricReduction

from fastcore._compat.metrics import newer_options
from fastcore._targets.monai.metrics import IOU
from fastcore.metrics._label_maps import LabelMapMetric, check_num_classes


class MeanIoU(LabelMapMetric, stock.MeanIoU):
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

    _target = IOU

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
        super().__init__(include_background, reduction, get_not_nans, ignore_empty, **newer_options(ignore_index))
        self.num_classes = check_num_classes(num_classes)
