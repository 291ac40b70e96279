"""The Dice metric's counts in kernels/_dice_metric.py: one launch, a small sum, and no sync."""

from __future__ import annotations

import torch
from torch import Tensor

from fastcore._ops.dice_metric import reference
from fastcore._ops.dice_metric.spec import ARGMAX, INDICES
from fastcore._ops.launch import launch
from fastcore._ops.memory import in_memory
from fastcore._ops.tiling import Tiling
from fastcore.kernels import _dice_metric as kernels


def count(prediction: Tensor, labels: Tensor, kind: int, classes: int, ignore_index: int | None) -> Tensor:
    batch, channels, voxels = labels.shape
    prediction, labels = in_memory(prediction), in_memory(labels)
    needs_all_channels = kind in (INDICES, ARGMAX) or channels == 1 or ignore_index is not None
    tiling = Tiling(classes, needs_all_channels, prediction, labels)
    parts = labels.new_empty((batch, tiling.splits, classes, 3), dtype=torch.float32)
    launch(
        kernels.dice_metric_kernel,
        tiling.rows * tiling.splits,
        *(*tiling.with_strides(prediction), *tiling.with_strides(labels), ignore_index, parts),
        *(classes, voxels, tiling.splits, tiling.blocks_per_program),
        KIND=kind,
        LABEL_INDICES=channels == 1,
        maxnreg=tiling.max_registers,
        **tiling.options,
    )
    return parts.sum(1, dtype=torch.float64)


def self_check(device: torch.device) -> None:
    ramp = torch.arange(3 * 1027, dtype=torch.float32, device=device).view(1, 3, -1)
    arguments = (ramp.sin(), ramp[:, :1] % 3, ARGMAX, 3, None)
    torch.testing.assert_close(count(*arguments), reference.count(*arguments), rtol=0, atol=0)
