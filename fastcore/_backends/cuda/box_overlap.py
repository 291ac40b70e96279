"""The overlaps in kernels/_box_overlap.py: one launch each way, and no sync."""

from __future__ import annotations

from typing import Any

import torch
import triton
from torch import Tensor

from fastcore._backends.box_overlap import AREA, GIOU
from fastcore._backends.cuda import LAUNCH, on
from fastcore._backends.reference import box_overlap as reference
from fastcore.kernels import _box_overlap as kernels

_ROWS = 256  # of paired boxes: two for each thread, as three 128-bit loads in 3D


def overlap(first: Tensor, second: Tensor, measure: int, paired: bool) -> Tensor:
    values = first.new_empty((*first.shape[:2], 1 if paired else second.shape[1]))
    if not values.numel():
        return values
    if paired:
        return _paired(first, second, measure, None, values)
    (batch, rows, columns), options = values.shape, _options(first, measure) | _tile(values.shape[2], 1024)
    tiles = batch * triton.cdiv(rows, options["ROWS"]) * triton.cdiv(columns, options["COLUMNS"])
    with on(first.device):
        kernels.all_pairs[(tiles,)](first.contiguous(), second.contiguous(), values, rows, columns, **options)
    return values


def gradient(first: Tensor, second: Tensor, measure: int, paired: bool, upstream: Tensor) -> Tensor:
    if not upstream.numel():
        return torch.zeros_like(first)
    result = first.new_empty(first.shape)
    if paired:
        return _paired(first, second, measure, upstream.reshape(-1), result)
    (batch, rows, columns), options = upstream.shape, _options(first, measure) | _tile(upstream.shape[2], 128)
    with on(first.device):
        kernels.all_pairs_gradient[(batch * triton.cdiv(rows, options["ROWS"]),)](
            first.contiguous(), second.contiguous(), upstream, upstream.stride(), result, rows, columns, **options
        )
    return result


def _paired(first: Tensor, second: Tensor, measure: int, upstream: Tensor | None, result: Tensor) -> Tensor:
    count, step = first.shape[0] * first.shape[1], 0 if upstream is None else upstream.stride(0)
    boxes = first.contiguous(), None if measure == AREA else second.contiguous()
    with on(first.device):
        kernels.paired[(triton.cdiv(count, _ROWS),)](
            *boxes, upstream, step, result, count, ROWS=_ROWS, **_options(first, measure)
        )
    return result


def _options(boxes: Tensor, measure: int) -> dict[str, Any]:
    # Without contraction the values are a CPU's, so a threshold falls the same way on both.
    return {"MEASURE": measure, "AXES": boxes.shape[2] // 2, **LAUNCH, "enable_fp_fusion": False}


def _tile(columns: int, pairs: int) -> dict[str, int]:
    width = 16 if columns <= 16 else 128  # few shapes, since each is a compilation
    return {"ROWS": pairs // width, "COLUMNS": width}


def self_check(device: torch.device) -> None:
    low = torch.arange(2 * 37, dtype=torch.float32, device=device).view(1, -1, 2).sin()
    boxes = torch.cat([low, low + low.flip(1).abs() + 0.1], 2)
    for paired in (False, True):
        arguments = (boxes, boxes.roll(1, 1) + 0.01, GIOU, paired)
        torch.testing.assert_close(overlap(*arguments), reference.definition(*arguments))
