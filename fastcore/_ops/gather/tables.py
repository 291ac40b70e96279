"""The tables that the compiled backends read."""

from __future__ import annotations

from array import array
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from fastcore._ops.gather.spec import ADD, COPY, FILL_BOX, MULTIPLY, OUTPUTS, SEPARABLE, WIDE, Plan


def is_covered(plan: Plan, dtype: torch.dtype) -> bool:
    opcodes = [step.opcode for step in plan.program]
    boxes = opcodes[2:] if opcodes[:2] == [MULTIPLY, ADD] else opcodes
    if set(boxes) - {FILL_BOX} or any(isinstance(operand, Tensor) for step in plan.program for operand in step):
        return False
    if plan.mode == SEPARABLE or plan.displacement is not None or (dtype == torch.float64 and opcodes):
        return False
    if plan.mode == COPY and (any(plan.origin) or plan.size != plan.window):
        return False
    reach = sum((size - 1) * abs(stride) for size, stride in zip(plan.window, plan.strides, strict=True))
    small = reach < 2**31 and max(*plan.window, *plan.size) < 2**22 and np.prod(plan.size) < 2**31
    known = dtype in OUTPUTS and (dtype != torch.bool or plan.source.dtype == dtype)
    return bool(small) and known and plan.source.dtype in OUTPUTS and plan.source.dtype not in WIDE


def tables(plans: Sequence[Plan], channels: int) -> tuple[bytes, bytes]:
    """The rows of gather::Plan in kernels/_gather.h, and the floats that they point into."""
    rows, numbers = array("q"), array("f")
    neutral = [1.0] * channels + [-0.0] * channels  # adding +0 would change a -0
    for plan in plans:
        source, boxes = plan.source, [step for step in plan.program if step.opcode == FILL_BOX]
        rows.extend((source.data_ptr() + plan.offset * source.itemsize, OUTPUTS[source.dtype], source.stride(0)))
        rows.extend((*plan.strides, *plan.window, plan.mode, plan.padding, len(numbers), len(boxes)))
        scaling = [np.broadcast_to(step.a, channels) for step in plan.program if step.opcode != FILL_BOX]
        numbers.extend(np.ravel(scaling).tolist() if scaling else neutral)
        for box in boxes:
            numbers.extend((*box.a, *box.b, *np.broadcast_to(box.c, channels).tolist()))
        for steps in plan.steps:
            numbers.frombytes(steps.astype(np.float32).tobytes())
    return rows.tobytes(), numbers.tobytes()
