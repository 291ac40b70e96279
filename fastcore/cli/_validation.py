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
    """Each channel's mean Dice over the cases that contain it, and the first case's predicted and true label maps."""
    masks, classes = task.labels.masks(CPU), len(task.labels.regions)
    sums, counts, preview = torch.zeros(classes, dtype=torch.float64), torch.zeros(classes), list[np.ndarray]()
    with job.sharing_errors():
        for case in task.held_out:
            predicted = _predict(model, case, patch, task.labels.exclusive)
            truth, ignored = masks(torch.from_numpy(case.label)[None])
            preview = preview or [_label_map(predicted), _label_map(truth)]
            scores: Any = metric((predicted if ignored is None else predicted & ~ignored).byte(), truth.byte())
            sums += scores[0].nan_to_num()
            counts += ~scores[0].isnan()
    # Not `aggregate`: MONAI's, which --stock has, hangs if a rank holds no case.
    pairs = zip(job.all_reduce_sum(sums.tolist()), job.all_reduce_sum(counts.tolist()), strict=True)
    return [total / count if count else None for total, count in pairs], preview


@torch.no_grad()
def _predict(model: nn.Module, case: Case, patch: tuple[int, ...], exclusive: bool) -> Tensor:
    """The masks (1, channels, *space) where the logit is positive. With `exclusive`, only the largest logit counts."""
    image, device = torch.from_numpy(case.image)[None], next(model.parameters()).device
    logits: Any = sliding_window_inference(image, patch, 4, model.eval(), mode="gaussian", sw_device=device)
    if not logits.isfinite().all():
        raise UserError(f"the trained model's output for {case.name} is not finite; try a lower --lr")
    if not exclusive:
        return logits > 0
    best, channel = logits.max(1, keepdim=True)
    return torch.zeros_like(logits, dtype=torch.bool).scatter_(1, channel, best > 0)


def _label_map(masks: Tensor) -> np.ndarray:
    """Masks as one map, with i + 1 for channel i. Where regions overlap, the later channel wins."""
    label_map = np.zeros(masks.shape[2:], np.int32)
    for number, mask in enumerate(masks[0].numpy(), 1):
        label_map[mask] = number
    return label_map
