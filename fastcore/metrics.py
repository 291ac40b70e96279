"""Segmentation metrics that take one pass over the prediction."""

from __future__ import annotations

from typing import Any, Literal

import monai.metrics
import torch
from monai.utils import MetricReduction
from torch import Tensor

from fastcore import _distributed
from fastcore._ops import dice_metric as _counts
from fastcore._ops import select as _select
from fastcore._ops import volume as _volume
from fastcore._ops.dice_metric import spec as _op

__all__ = ["DiceMetric"]


class DiceMetric(monai.metrics.DiceMetric):
    """``monai.metrics.DiceMetric``, counted in one pass.

    Args:
        from_logits: score the network's output as it is. ``"softmax"`` predicts the class with the largest logit,
            and ``"sigmoid"`` each channel whose logit is 0 or more. ``True`` is ``"softmax"`` for several channels
            and ``"sigmoid"`` for one. The labels may be masks or one channel of class indices.

    The other arguments are MONAI's. In a process group, ``aggregate()`` covers the cases of all ranks, and every
    rank must call it, even one that scored none.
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
        # MONAI 1.6.0 lacks ignore_index, and needs it only for per_component.
        newer: dict[str, Any] = {"ignore_index": ignore_index} if per_component and ignore_index is not None else {}
        super().__init__(
            include_background,
            reduction,
            get_not_nans,
            ignore_empty,
            num_classes,
            return_with_label,
            per_component,
            **newer,
        )
        self.ignore_index = self.dice_helper.ignore_index = ignore_index
        self.from_logits = from_logits

    def __len__(self) -> int:
        # As in MONAI, asking whether an unused metric is empty waits for no other rank.
        return super().__len__() if self._buffers or self._synced else 0

    def _sync(self) -> None:
        # In MONAI's, a rank without cases skips the gathering, and the others wait for it for ever.
        if self._synced or not _distributed.in_group():
            super()._sync()
        elif (scores := _gathered(self._buffers[0] if self._buffers else [])) is not None:
            self._synced_tensors, self._synced = [scores], True

    def _compute_tensor(self, y_pred: Tensor, y: Tensor) -> Tensor:  # type: ignore[override]
        y_pred, y = _volume.plain(y_pred, "y_pred"), _volume.plain(y, "y")
        if y_pred.dim() < 3:
            raise ValueError(f"y_pred should have at least 3 dimensions (batch, channel, spatial), got {y_pred.dim()}.")
        _volume.check_device(y_pred, "y_pred", y, "y")
        channels = y_pred.shape[1]
        classes = channels if self.num_classes is None else self.num_classes
        if not self.from_logits:
            reading = _op.INDICES if channels == 1 else _op.MASKS
        elif self.from_logits == "sigmoid" or (self.from_logits is True and channels == 1):
            reading = _op.THRESHOLD
        elif channels > 1:
            reading = _op.ARGMAX
        else:
            raise ValueError("from_logits='softmax' needs two channels or more, but y_pred has one; use 'sigmoid'")
        if self.per_component:
            _select.select("dice_metric", y.device, "per_component")  # raises if a compiled backend is forced
            return super()._compute_tensor(_discrete(y_pred, reading), y)

        if reading == _op.THRESHOLD and channels == 1 and classes > 1:
            y_pred, reading = _discrete(y_pred, reading), _op.INDICES  # the mask then names class 0 or 1
        found = classes if reading == _op.INDICES else channels
        # With one class, MONAI scores channel 1 of a tensor that has several.
        needed = 2 if classes == 1 and max(channels, *y.shape[1:2]) > 1 else classes
        fits = y.dim() == y_pred.dim() and (len(y), *y.shape[2:]) == (len(y_pred), *y_pred.shape[2:])
        if not fits or classes < 1 or (reading != _op.INDICES and channels < classes) or 1 < y.shape[1] < needed:
            raise ValueError(
                f"y has shape {tuple(y.shape)} but y_pred has shape {tuple(y_pred.shape)}; for {classes} classes, each "
                "needs one channel per class or one channel of class indices, over the same samples and voxels"
            )
        found = max(found, needed)
        if y.shape[1] not in (1, found):
            _select.select("dice_metric", y.device, "labels with another number of classes")
            return super()._compute_tensor(_discrete(y_pred, reading), y)

        both, predicted, labelled = _counts.dice_counts(y_pred, y, reading, found, self.ignore_index).unbind(2)
        empty = torch.nan if self.ignore_empty else (labelled + predicted <= 0).to(both.dtype)
        scores = torch.where(labelled > 0, 2 * both / (labelled + predicted), empty)
        first = int(needed > classes or (classes > 1 and not self.include_background))
        return scores[:, first:needed].to(torch.float64 if y.dtype == torch.float64 else torch.float32).contiguous()


def _gathered(rows: list[Tensor]) -> Tensor | None:
    """Every rank's scores, in the order of the ranks, or None if there are none."""
    scores = torch.stack(rows) if rows else torch.empty(0, 0)
    parts = _distributed.all_gather_values(scores)
    if not (scored := [part for part in parts if len(part)]):
        return None
    if len({part.shape[1] for part in scored}) > 1:
        widths = [part.shape[1] for part in parts]
        raise ValueError(f"the ranks scored different numbers of classes, {widths}; give each the same num_classes")
    return torch.cat(scored).to(scores.device if rows else _distributed.collective_device_type())


def _discrete(y_pred: Tensor, reading: int) -> Tensor:
    if reading == _op.ARGMAX:
        return torch.zeros_like(y_pred, dtype=torch.uint8).scatter_(1, y_pred.argmax(1, keepdim=True), 1)
    return (y_pred >= 0).to(torch.uint8) if reading == _op.THRESHOLD else y_pred
