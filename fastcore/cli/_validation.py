"""Scores the trained model on the held-out cases, each exactly once."""

from __future__ import annotations

from typing import Any

import monai.metrics
import numpy as np
import torch
from monai.inferers import sliding_window_inference
from torch import Tensor, nn

from fastcore.cli._errors import UserError
from fastcore.cli._job import Job
from fastcore.cli._task import Case, Task

CPU = torch.device("cpu")


def validate(
    job: Job, task: Task, model: nn.Module, patch: tuple[int, ...], metric: monai.metrics.DiceMetric
) -> tuple[list[float | None], list[np.ndarray]]:
    """Each channel's Dice, averaged over the cases that contain it; and the first case's prediction and label."""
    masks, classes = task.labels.masks(CPU), len(task.labels.regions)
    sums, counts, shown = torch.zeros(classes, dtype=torch.float64), torch.zeros(classes), list[np.ndarray]()
    with job.together():
        for case in task.held_out:
            found = _predict(model, case, patch, task.labels.exclusive)
            truth, ignored = masks(torch.from_numpy(case.label)[None])
            shown = shown or [_painted(found), _painted(truth)]
            scores: Any = metric((found if ignored is None else found & ~ignored).byte(), truth.byte())
            sums += scores[0].nan_to_num()
            counts += ~scores[0].isnan()
    # Not `aggregate`: MONAI's, which --stock has, hangs if a rank holds no case.
    pairs = zip(job.total(sums.tolist()), job.total(counts.tolist()), strict=True)
    return [total / count if count else None for total, count in pairs], shown


@torch.no_grad()
def _predict(model: nn.Module, case: Case, patch: tuple[int, ...], exclusive: bool) -> Tensor:
    """A mask per channel, where that is more likely than not. Of classes that exclude each other, the likeliest."""
    image, device = torch.from_numpy(case.image)[None], next(model.parameters()).device
    logits: Any = sliding_window_inference(image, patch, 4, model.eval(), mode="gaussian", sw_device=device)
    if not logits.isfinite().all():
        raise UserError(f"the trained model's output for {case.name} is not finite; try a lower --lr")
    if not exclusive:
        return logits > 0
    best, channel = logits.max(1, keepdim=True)
    return torch.zeros_like(logits, dtype=torch.bool).scatter_(1, channel, best > 0)


def _painted(masks: Tensor) -> np.ndarray:
    """A map of channel numbers from 1, in which a later region covers an earlier one."""
    painted = np.zeros(masks.shape[2:], np.int32)
    for number, mask in enumerate(masks[0].numpy(), 1):
        painted[mask] = number
    return painted
