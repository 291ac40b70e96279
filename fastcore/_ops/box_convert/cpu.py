"""The box conversion in csrc/box_convert.cpp."""

from __future__ import annotations

import torch
from torch import Tensor

from fastcore._ops.box_convert.spec import Plan
from fastcore._ops.extension import _C
from fastcore._ops.memory import is_unreadable
from fastcore._ops.select import threads

# Converts a float NumPy array without a copy, or returns None. Going through torch would take five times as long.
convert_array = _C.box_convert_array


def convert(boxes: Tensor, plan: Plan) -> tuple[Tensor, bool]:
    result = torch.empty_like(boxes) if boxes.is_contiguous() else boxes.new_empty(boxes.shape)
    inverted = None if is_unreadable(boxes) else _C.box_convert(boxes, plan, result, threads)
    if inverted is None and result.numel():  # an empty tensor counts as contiguous whatever its strides
        return convert(result.copy_(boxes.detach()), plan)
    return result, bool(inverted)
