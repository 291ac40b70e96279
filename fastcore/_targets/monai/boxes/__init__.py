"""The functions of `monai.data.box_utils`, which MONAI's detectors, matchers and box transforms call.

`fastcore.boxes` calls the modules of this package too, so none imports MONAI. The patch passes them `as_monai`, to get
MONAI's result to the bit: later code truncates coordinates, and compares overlaps with thresholds.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fastcore._compat.versions import release_of
from fastcore._ops.box_overlap.spec import GIOU, IOU
from fastcore._ops.select import select
from fastcore._targets.monai.boxes import modes, nms, overlap
from fastcore._targets.target import Reporter, Target, Unsupported

_MODULE = "monai.data.box_utils"
_FLOATS = (torch.float32, torch.float64, np.dtype("f4"), np.dtype("f8"))
_CPU = torch.device("cpu")
# From 2.14 on, `clamp` has no gradient at its bound, as where two boxes just touch. The kernels have the older one.
HAS_TORCHS_GRADIENT_AT_TIES = release_of(torch.__version__) < (2, 14, 0)


class _Function(Target):
    part = "boxes"

    def __init__(self, name: str, op: str, replacement: Callable[..., Any]) -> None:
        super().__init__(f"{_MODULE}:{name}")
        self.op, self.replacement, self.clamps = op, replacement, op != "nms" and name != "box_area"

    def run(self, reporter: Reporter, /, *args: Any, **kwargs: Any) -> Any:
        boxes, stock = args[0] if args else kwargs.get("boxes", kwargs.get("boxes1")), sys.modules[_MODULE]
        # The drop-ins read other shapes in their own way, and round other dtypes less often than MONAI does.
        if not isinstance(boxes, (Tensor, np.ndarray)) or boxes.ndim != 2:
            raise Unsupported("boxes that are not an array of shape (N, 4) or (N, 6)")
        if not any(boxes.dtype is dtype for dtype in _FLOATS):
            raise Unsupported(f"{boxes.dtype} boxes")
        if stock.COMPUTE_DTYPE is not torch.float32 or stock.TO_REMOVE:
            raise Unsupported("the program has changed COMPUTE_DTYPE or TO_REMOVE")
        if select(self.op, device := boxes.device if isinstance(boxes, Tensor) else _CPU) == "reference":
            raise Unsupported(f"no compiled kernel runs on {device.type}")
        needs_gradient = any(getattr(each, "requires_grad", False) for each in (*args, *kwargs.values()))
        if needs_gradient and torch.is_grad_enabled() and self.clamps and not HAS_TORCHS_GRADIENT_AT_TIES:
            raise Unsupported("the boxes need a gradient, which from torch 2.14 on differs where they just touch")
        return self.replacement(*args, **kwargs)


def _clip(boxes: Any, spatial_size: Any, remove_empty: bool = True) -> Any:
    if not all(side == int(side) < 2**15 for side in map(float, spatial_size)):
        raise Unsupported("an image size that int16 cannot hold")  # older releases cast it to that
    return modes.clipped(boxes, spatial_size, remove_empty, as_monai=True)


def _batched_nms(
    boxes: Any, scores: Any, labels: Any, nms_thresh: float, max_proposals: int = -1, box_overlap_metric: Any = None
) -> Any:
    if not (boxes.isfinite() if isinstance(boxes, Tensor) else np.isfinite(boxes)).all():
        raise Unsupported("boxes that are not finite")
    if labels is not None and boxes.itemsize == 8:  # releases differ in the dtype in which they shift those
        raise Unsupported("float64 boxes, which MONAI's code hands to the fast non_max_suppression")
    return nms.suppress(boxes, scores, labels, nms_thresh, max_proposals, box_overlap_metric, as_monai=True)


def _nms(boxes: Any, scores: Any, *args: Any, **kwargs: Any) -> Any:
    return _batched_nms(boxes, scores, None, *args, **kwargs)


_Function("box_area", "box_overlap", overlap.area)
_Function("box_iou", "box_overlap", partial(overlap.measured, measure=IOU, paired=False, as_monai=True))
_Function("box_giou", "box_overlap", partial(overlap.measured, measure=GIOU, paired=False, as_monai=True))
_Function("box_pair_giou", "box_overlap", partial(overlap.measured, measure=GIOU, paired=True, as_monai=True))
_Function("clip_boxes_to_image", "box_convert", _clip)
_Function("convert_box_mode", "box_convert", partial(modes.converted, as_monai=True))
_Function("batched_nms", "nms", _batched_nms)
_Function("non_max_suppression", "nms", _nms)
