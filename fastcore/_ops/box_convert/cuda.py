"""The box conversion in kernels/_box_convert.py: one launch, and no sync."""

from __future__ import annotations

import struct

import torch
from torch import Tensor

from fastcore._ops.box_convert import reference
from fastcore._ops.box_convert.spec import Plan
from fastcore._ops.launch import ceil_div, launch
from fastcore._ops.memory import in_memory
from fastcore.kernels import _box_convert as kernels

_ROWS = 256


def convert(boxes: Tensor, plan: Plan) -> tuple[Tensor, bool]:
    rows = in_memory(boxes.detach()).reshape(-1, boxes.shape[-1]).contiguous()
    result = torch.empty_like(boxes, memory_format=torch.contiguous_format)
    count, columns = rows.shape
    if count:
        launch(
            kernels.box_convert_kernel,
            ceil_div(count, _ROWS),
            *(rows, result, count, *map(_fp64_bits, plan[2:4] + plan[5:])),
            FIRST=plan.first,
            SECOND=plan.second,
            COLUMNS=columns,
            ROWS=_ROWS,
        )
    return result, False


def _fp64_bits(numbers: tuple[float, ...] | None) -> tuple[int, ...] | None:
    """Pass floats as integers: Triton rounds a float argument to fp32, and compiles again for each constexpr."""
    return None if numbers is None else struct.unpack(f"{len(numbers)}q", struct.pack(f"{len(numbers)}d", *numbers))


def self_check(device: torch.device) -> None:
    boxes = torch.arange(4 * 300, dtype=torch.float32, device=device).view(-1, 4).sin()
    plan = Plan((0, 1, 2, 3), (2, 3, 0, 1), (0.5, 0.5, 1.0, 1.0), (0.5, 0.5, -1.0, -1.0))
    torch.testing.assert_close(convert(boxes, plan)[0], reference.definition(boxes, plan))
