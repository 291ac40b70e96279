"""Intersection over union, from masks or label maps."""

from monai.metrics import meaniou as stock

from fastcore._targets.monai.metrics import IOU
from fastcore._targets.subclasses import with_stock_signature
from fastcore.metrics._label_maps import LabelMapMetric


@with_stock_signature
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
