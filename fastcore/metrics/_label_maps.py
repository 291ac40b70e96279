"""What the IoU and surface metrics add to MONAI's: label maps, and a spacing for each sample of a list."""

from __future__ import annotations

from numbers import Integral
from typing import Any

from fastcore._compat.metrics import DropInMetric
from fastcore._ops.masks import MAX_CLASSES
from fastcore._targets.monai.metrics.inputs import spacing_array


class LabelMapMetric(DropInMetric):
    def __init__(self, *args: Any, num_classes: int | None = None, **kwargs: Any) -> None:
        is_count = isinstance(num_classes, Integral) and not isinstance(num_classes, bool)
        if num_classes is not None and not (is_count and 1 <= num_classes <= MAX_CLASSES):
            raise ValueError(
                f"num_classes must be None, or a whole number from 1 to {MAX_CLASSES} that counts the background too; "
                f"got {num_classes!r}"
            )
        super().__init__(*args, **kwargs)
        self.num_classes = num_classes and int(num_classes)

    def _options_per_sample(self, y_pred: Any, y: Any, options: dict[str, Any]) -> list[dict[str, Any]] | None:
        if y is None:
            raise TypeError("y must be a tensor, or a list of tensors with one per sample; got None")
        if len(y_pred) != len(y):  # MONAI would score only as many samples as the shorter list has
            raise ValueError(f"y_pred has {len(y_pred)} samples but y has {len(y)}; give each prediction its labels")
        if options.get("spacing") is None:
            return None
        spacing = spacing_array(options["spacing"])
        if spacing.ndim < 2 or len(spacing) == 1:
            return None
        if len(spacing) != len(y):
            raise ValueError(f"spacing has {len(spacing)} rows but there are {len(y)} samples; give one row for each")
        return [options | {"spacing": row} for row in spacing.tolist()]
