"""The private methods and buffers through which one of MONAI's metrics is extended."""

from __future__ import annotations

from typing import Any

import torch
from monai.metrics import CumulativeIterationMetric
from torch import Tensor

from fastcore import _distributed

SCORE_BATCH = "_compute_tensor"


class DropInMetric(CumulativeIterationMetric):
    """Hands each batch to the metric's target, and gathers the scores. List it before MONAI's among the bases."""

    _target: Any

    def _options_per_sample(self, y_pred: Any, y: Any, options: dict[str, Any]) -> list[dict[str, Any]] | None:
        """For lists of samples, each sample's own keyword arguments, or None if all get `options`."""
        return None

    def _compute_tensor(self, y_pred: Tensor, y: Any = None, **kwargs: Any) -> Tensor:
        return self._target(self, y_pred, y, **kwargs)

    def _compute_list(self, y_pred: Any, y: Any = None, **kwargs: Any) -> Any:
        compute: Any = super()._compute_list
        if (per_sample := self._options_per_sample(y_pred, y, kwargs)) is None:
            return compute(y_pred, y, **kwargs)
        return torch.cat([compute([y_pred[i]], [y[i]], **options) for i, options in enumerate(per_sample)])

    def __len__(self) -> int:
        # As in MONAI, asking whether an unused metric is empty waits for no other rank.
        return super().__len__() if self._target.gathering.reason or self._buffers or self._synced else 0

    def _sync(self) -> None:
        # In MONAI's, a rank without cases skips the gathering, and the others wait for it for ever.
        if self._target.gathering.reason or self._synced or not _distributed.in_group():
            super()._sync()
        elif (scores := _gather_scores(self._buffers[0] if self._buffers else [])) is not None:
            self._synced_tensors, self._synced = [scores], True


def _gather_scores(rows: list[Tensor]) -> Tensor | None:
    """Every rank's scores, in the order of the ranks, or None if there are none."""
    scores = torch.stack(rows) if rows else torch.empty(0, 0)
    parts = _distributed.all_gather_values(scores)
    if not (scored := [part for part in parts if len(part)]):
        return None
    if len({part.shape[1] for part in scored}) > 1:
        widths = [part.shape[1] for part in parts]
        raise ValueError(f"the ranks scored different numbers of classes, {widths}; give each the same num_classes")
    return torch.cat(scored).to(scores.device if rows else _distributed.collective_device_type())
