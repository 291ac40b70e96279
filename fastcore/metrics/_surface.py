"""The metrics that compare the surfaces of a prediction and its labels."""

from monai.metrics import hausdorff_distance, surface_dice, surface_distance

from fastcore._targets.monai import metrics as targets
from fastcore._targets.subclasses import with_stock_signature
from fastcore.metrics._label_maps import LabelMapMetric


@with_stock_signature
class HausdorffDistanceMetric(LabelMapMetric, hausdorff_distance.HausdorffDistanceMetric):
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

    _target = targets.HAUSDORFF


@with_stock_signature
class SurfaceDistanceMetric(LabelMapMetric, surface_distance.SurfaceDistanceMetric):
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

    _target = targets.SURFACE_DISTANCE


@with_stock_signature
class SurfaceDiceMetric(LabelMapMetric, surface_dice.SurfaceDiceMetric):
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

    _target = targets.SURFACE_DICE
