"""What the metrics' targets share."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from fastcore._compat.metrics import DropInMetric
from fastcore._ops.masks import SegmentationPair
from fastcore._ops.select import select_if_compiled
from fastcore._targets.monai.metrics.inputs import as_one_hot, segmentation_pair
from fastcore._targets.target import Reporter, Target, Unsupported
from fastcore._targets.upstream import Upstream


class Metric(Target):
    """Scores one batch."""

    part = "metrics"
    gathering = Upstream("monai.metrics.metric:Cumulative.get_buffer")  # of the ranks' scores, which a drop-in redoes

    def name(self, metric: Any, /, *args: Any, **kwargs: Any) -> str:
        return type(metric).__name__

    def stock(self, metric: Any, /, *args: Any, **kwargs: Any) -> Any:
        return (self.stock_for_drop_in if isinstance(metric, DropInMetric) else self.original)(metric, *args, **kwargs)

    def stock_for_drop_in(self, metric: Any, y_pred: Tensor, y: Tensor, **options: Any) -> Any:
        """A drop-in has more forms of input, which this turns into those that MONAI takes."""
        if metric.num_classes:
            y_pred, y = as_one_hot(pair_for(metric, y_pred, y), y_pred, y)
        return self.original(metric, y_pred, y, **options)


def own_option(metric: Any, name: str) -> Any:
    """An option that only the drop-in has. A subclass of MONAI's metric may use the name for something else."""
    return getattr(metric, name) if isinstance(metric, DropInMetric) else None


def pair_for(metric: Any, y_pred: Tensor, y: Tensor) -> SegmentationPair:
    classes, ignore_index = own_option(metric, "num_classes"), getattr(metric, "ignore_index", None)
    return segmentation_pair(y_pred, y, classes, metric.include_background, ignore_index)


def require_kernel(reporter: Reporter, op: str, device: torch.device) -> None:
    """Under the patch, MONAI's code runs in place of `reference`. A drop-in keeps that, for its exact counts."""
    if reporter.is_patch and not select_if_compiled(op, device):
        raise Unsupported(f"there is no compiled kernel for {device.type} tensors")
