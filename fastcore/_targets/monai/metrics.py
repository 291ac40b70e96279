"""MONAI's segmentation metrics. Its handlers hold these, and so need no patch of their own."""

from __future__ import annotations

from typing import Any

from monai.data import MetaTensor
from torch import Tensor

from fastcore import metrics
from fastcore._compat import metrics as stock
from fastcore._compat.monai_patch_points import SCORE_BATCH
from fastcore._targets.monai.meta_tensors import with_metadata_of
from fastcore._targets.subclasses import DropInMethod
from fastcore._targets.target import Reporter, Unsupported

# MONAI's DiceMetric scores through a helper, which has its own copy of each of these.
_DICE_OPTIONS = {"include_background": True, "ignore_empty": True, "num_classes": None}
_NEWER_DICE_OPTIONS = {"per_component": False, "ignore_index": None}
_DICE_HELPER_OPTIONS = {"apply_argmax": False, "threshold": False, "get_not_nans": False, "reduction": "none"}

_NO_NUM_CLASSES = property(lambda metric: None)  # a subclass's own `num_classes` is not the drop-in's option


class _Surface(DropInMethod):
    part = "metrics"

    def fallback_reason(self, stand_in: Any) -> str:
        return stand_in._fallback_reason() or "an unusual shape"


class _IoU(DropInMethod):
    part = "metrics"

    def run(self, reporter: Reporter, metric: Any, /, y_pred: Tensor, y: Tensor) -> Any:
        return with_metadata_of(super().run(reporter, metric, y_pred, y), y_pred, y)


class _Dice(DropInMethod):
    part = "metrics"

    def fallback_reason(self, stand_in: Any) -> str:
        return "per_component" if stand_in.per_component else "labels with another number of classes"

    def run(self, reporter: Reporter, metric: Any, /, y_pred: Tensor, y: Tensor) -> Any:
        helper, defaults = metric.dice_helper, _DICE_OPTIONS | _NEWER_DICE_OPTIONS
        expected = {name: getattr(metric, name, default) for name, default in defaults.items()} | _DICE_HELPER_OPTIONS
        is_stock = type(helper).__module__ == stock.DiceMetric.__module__
        if not is_stock or any(getattr(helper, name, value) != value for name, value in expected.items()):
            raise Unsupported("its options or its dice_helper were changed after it was made")
        scores = super().run(reporter, metric, y_pred, y)
        # MONAI scores one sample at a time, so its result has the metadata of the first.
        source = y_pred if isinstance(y_pred, MetaTensor) else y
        return with_metadata_of(scores, source[0]) if isinstance(source, MetaTensor) else scores


_Dice(stock.DiceMetric, metrics.DiceMetric, SCORE_BATCH, from_logits=False, **_NEWER_DICE_OPTIONS)
_IoU(stock.MeanIoU, metrics.MeanIoU, SCORE_BATCH, num_classes=_NO_NUM_CLASSES)
for name in ("HausdorffDistanceMetric", "SurfaceDistanceMetric", "SurfaceDiceMetric"):
    _Surface(getattr(stock, name), getattr(metrics, name), SCORE_BATCH, num_classes=_NO_NUM_CLASSES)
