"""The overlaps in kernels/_box_overlap.py: one launch each way, and no sync."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from fastcore._ops.box_overlap import reference
from fastcore._ops.box_overlap.spec import AREA, GIOU
from fastcore._ops.launch import ceil_div, launch
from fastcore._ops.memory import in_memory
from fastcore.kernels import _box_overlap as kernels

_ROWS = 256  # of paired boxes: two for each thread, as three 128-bit loads in 3D


def overlap(first: Tensor, second: Tensor, measure: int, paired: bool) -> Tensor:
    values = first.new_empty((*first.shape[:2], 1 if paired else second.shape[1]))
    if not values.numel():
        return values
    (batch, rows, columns), boxes, options = values.shape, _boxes(first, second, measure), _options(first, measure)
    if paired:
        count = batch * rows
        launch(kernels.paired_overlap_kernel, ceil_div(count, _ROWS), *boxes, values, count, ROWS=_ROWS, **options)
    else:
        tile = _tile(columns, 4096 // values.itemsize)  # 1024 pairs in fp64 would take nearly every register
        tiles = batch * ceil_div(rows, tile["ROWS"]) * ceil_div(columns, tile["COLUMNS"])
        launch(kernels.all_pairs_overlap_kernel, tiles, *boxes, values, rows, columns, **tile, **options)
    return values


def gradient(first: Tensor, second: Tensor, measure: int, paired: bool, grad_output: Tensor) -> Tensor:
    if not grad_output.numel():
        return torch.zeros_like(first)
    (batch, rows, columns), boxes, options = grad_output.shape, _boxes(first, second, measure), _options(first, measure)
    result, grad_output = first.new_empty(first.shape), in_memory(grad_output)
    if paired:
        flat_grad, count = grad_output.reshape(-1), batch * rows
        arguments = (*boxes, flat_grad, flat_grad.stride(0), result, count)
        launch(kernels.paired_overlap_backward_kernel, ceil_div(count, _ROWS), *arguments, ROWS=_ROWS, **options)
    else:
        tile = _tile(columns, 128)
        launch(
            kernels.all_pairs_overlap_backward_kernel,
            batch * ceil_div(rows, tile["ROWS"]),
            *(*boxes, grad_output, grad_output.stride(), result, rows, columns),
            **tile,
            **options,
        )
    return result


def _boxes(first: Tensor, second: Tensor, measure: int) -> tuple[Tensor, Tensor | None]:
    return in_memory(first).contiguous(), None if measure == AREA else in_memory(second).contiguous()


def _options(boxes: Tensor, measure: int) -> dict[str, Any]:
    # Without fused multiply-adds the values equal the CPU's, so a threshold gives the same verdict on both.
    return {"MEASURE": measure, "AXES": boxes.shape[2] // 2, "enable_fp_fusion": False}


def _tile(columns: int, pairs: int) -> dict[str, int]:
    width = 16 if columns <= 16 else 128  # few shapes, since each is a compilation
    return {"ROWS": pairs // width, "COLUMNS": width}


def self_check(device: torch.device) -> None:
    low = torch.arange(2 * 37, dtype=torch.float32, device=device).view(1, -1, 2).sin()
    boxes = torch.cat([low, low + low.flip(1).abs() + 0.1], 2)
    for paired in (False, True):
        arguments = (boxes, boxes.roll(1, 1) + 0.01, GIOU, paired)
        torch.testing.assert_close(overlap(*arguments), reference.definition(*arguments))
