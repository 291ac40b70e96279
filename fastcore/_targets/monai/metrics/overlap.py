"""The metrics that count the voxels in which a prediction and its labels agree."""

from __future__ import annotations

from typing import Any

import torch
from monai.data import MetaTensor
from torch import Tensor

from fastcore._compat import releases
from fastcore._ops.dice_metric import dice_counts
from fastcore._ops.dice_metric.spec import ARGMAX, INDICES, MASKS, THRESHOLD
from fastcore._ops.iou import iou_counts
from fastcore._ops.select import select
from fastcore._ops.volume import READABLE, check_device, plain, uncovered
from fastcore._targets.monai.meta_tensors import with_metadata_of
from fastcore._targets.monai.metrics.base import Metric, own_option, pair_for, require_kernel
from fastcore._targets.target import Reporter, Unsupported


class IoU(Metric):
    def run(self, reporter: Reporter, metric: Any, /, y_pred: Tensor, y: Tensor) -> Tensor:
        require_kernel(reporter, "iou", y_pred.device)
        if getattr(metric, "ignore_index", None) is not None and not releases.IOU_IGNORES_VOXELS:
            raise Unsupported("ignore_index, on a MONAI older than 1.6.2")
        pair = pair_for(metric, y_pred, y)
        if not pair.labels.values.numel():
            raise Unsupported("empty tensors")
        both, predicted, labelled = iou_counts(pair).unbind(2)
        union = predicted + labelled - both
        if metric.ignore_empty:
            scores = torch.where(labelled > 0, both / union, torch.nan)
        else:
            scores = torch.where(union > 0, both / union, 1.0)
        scores = scores.to(torch.float64 if torch.float64 in (y_pred.dtype, y.dtype) else torch.float32)
        return with_metadata_of(scores, y_pred, y) if reporter.is_patch else scores


class Dice(Metric):
    """MONAI scores through the metric's `dice_helper`, so that holds the options that count."""

    def run(self, reporter: Reporter, metric: Any, /, y_pred: Tensor, y: Tensor) -> Tensor:
        helper, prediction, labels = metric.dice_helper, plain(y_pred, "y_pred"), plain(y, "y")
        is_stock = type(helper).__module__ == self.function.__module__
        if not is_stock or helper.apply_argmax or helper.threshold or helper.get_not_nans or helper.reduction != "none":
            raise Unsupported("its dice_helper was changed")
        require_kernel(reporter, "dice_metric", prediction.device)
        if reporter.is_patch and (reason := uncovered(prediction, READABLE, labels)):
            raise Unsupported(reason)
        scores, labelled = _dice_scores(helper, prediction, labels, _encoding(metric, prediction))
        # MONAI scores one sample at a time, so its result has the metadata of the first. For empty labels it has none.
        source = y_pred if isinstance(y_pred, MetaTensor) else y
        is_tracked = reporter.is_patch and isinstance(source, MetaTensor) and (not scores.is_cpu or labelled.any())
        return with_metadata_of(scores, source[0]) if is_tracked else scores

    def stock_for_drop_in(self, metric: Any, y_pred: Tensor, y: Tensor, **options: Any) -> Any:
        y_pred, y = plain(y_pred, "y_pred"), plain(y, "y")
        if metric.from_logits:
            y_pred = _discretize(y_pred, _encoding(metric, y_pred))
        return self.original(metric, y_pred, y, **options)


def _encoding(metric: Any, y_pred: Tensor) -> int:
    if y_pred.dim() < 3:
        raise ValueError(f"y_pred should have at least 3 dimensions (batch, channel, spatial), got {y_pred.dim()}.")
    from_logits, channels = own_option(metric, "from_logits"), y_pred.shape[1]
    if not from_logits:
        return INDICES if channels == 1 else MASKS
    if from_logits == "sigmoid" or (from_logits is True and channels == 1):
        return THRESHOLD
    if channels < 2:
        raise ValueError("from_logits='softmax' needs two channels or more, but y_pred has one; use 'sigmoid'")
    return ARGMAX


def _dice_scores(helper: Any, y_pred: Tensor, y: Tensor, encoding: int) -> tuple[Tensor, Tensor]:
    """The scores, and the number of labelled voxels for each."""
    check_device(y_pred, "y_pred", y, "y")
    if getattr(helper, "per_component", False):
        select("dice_metric", y.device, "per_component")  # raises if a compiled backend is forced
        raise Unsupported("per_component")
    channels = y_pred.shape[1]
    classes = channels if helper.num_classes is None else helper.num_classes
    if encoding == THRESHOLD and channels == 1 and classes > 1:
        y_pred, encoding = _discretize(y_pred, encoding), INDICES  # the mask then names class 0 or 1
    # With one class, MONAI scores channel 1 of a tensor that has several.
    end_class = 2 if classes == 1 and max((channels, *y.shape[1:2])) > 1 else classes
    fits = y.dim() == y_pred.dim() and (len(y), *y.shape[2:]) == (len(y_pred), *y_pred.shape[2:])
    if not fits or classes < 1 or (encoding != INDICES and channels < classes) or 1 < y.shape[1] < end_class:
        raise ValueError(
            f"y has shape {tuple(y.shape)} but y_pred has shape {tuple(y_pred.shape)}; for {classes} classes, each "
            "needs one channel per class or one channel of class indices, over the same samples and voxels"
        )
    counted_classes = max(classes if encoding == INDICES else channels, end_class)
    if y.shape[1] not in (1, counted_classes):
        select("dice_metric", y.device, reason := "labels with another number of classes")
        raise Unsupported(reason)

    ignore_index = getattr(helper, "ignore_index", None)
    both, predicted, labelled = dice_counts(y_pred, y, encoding, counted_classes, ignore_index).unbind(2)
    score_if_empty = torch.nan if helper.ignore_empty else (labelled + predicted <= 0).to(both.dtype)
    scores = torch.where(labelled > 0, 2 * both / (labelled + predicted), score_if_empty)
    first_class = int(end_class > classes or (classes > 1 and not helper.include_background))
    dtype = torch.float64 if y.dtype == torch.float64 else torch.float32
    return scores[:, first_class:end_class].to(dtype).contiguous(), labelled[:, first_class:end_class]


def _discretize(logits: Tensor, encoding: int) -> Tensor:
    """The masks that the logits predict."""
    if encoding == ARGMAX:
        return torch.zeros_like(logits, dtype=torch.uint8).scatter_(1, logits.argmax(1, keepdim=True), 1)
    return (logits >= 0).to(torch.uint8)
