"""The functions of `monai.data.box_utils`, which MONAI's detectors, matchers and box transforms call."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torch import Tensor

from fastcore import boxes
from fastcore._targets.target import Reporter, Target, Unsupported

_FLOATS = (torch.float32, torch.float64, np.dtype("f4"), np.dtype("f8"))


class _Function(Target):
    part = "boxes"

    def run(self, reporter: Reporter, /, *args: Any, **kwargs: Any) -> Any:
        given = args[0] if args else kwargs.get("boxes", kwargs.get("boxes1"))
        self._check_boxes(given)
        return getattr(boxes, self.original.__name__)(*args, **kwargs)

    def _check_boxes(self, given: Any) -> None:
        # The drop-ins read other shapes in their own way, and round other dtypes less often than MONAI does.
        if not isinstance(given, (Tensor, np.ndarray)) or given.ndim != 2:
            raise Unsupported("boxes that are not an array of shape (N, 4) or (N, 6)")
        if not any(given.dtype is dtype for dtype in _FLOATS):
            raise Unsupported(f"{given.dtype} boxes")


class _Suppression(_Function):
    def _check_boxes(self, given: Any) -> None:
        super()._check_boxes(given)
        if not (given.isfinite() if isinstance(given, Tensor) else np.isfinite(given)).all():
            raise Unsupported("boxes that are not finite")


for name in ("box_area", "box_giou", "box_iou", "box_pair_giou", "clip_boxes_to_image", "convert_box_mode"):
    _Function(f"monai.data.box_utils:{name}")
for name in ("batched_nms", "non_max_suppression"):
    _Suppression(f"monai.data.box_utils:{name}")
