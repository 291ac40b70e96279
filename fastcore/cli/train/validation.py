"""Scores the model on the held-out cases, each exactly once and on its scan's own grid."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fastcore.cli.common.errors import UserError
from fastcore.cli.common.job import Job
from fastcore.cli.common.memory import explaining_failures
from fastcore.cli.scans import number_labels
from fastcore.cli.scans.labels import Labels
from fastcore.cli.stored_run.segmenter import Segmenter
from fastcore.cli.train.cases.task import Case, Task


@dataclass(frozen=True)
class Preview:
    """One slice of a case. Its label maps have i + 1 for region i, and the later one where regions overlap."""

    name: str
    image: np.ndarray
    prediction: np.ndarray
    label: np.ndarray
    aspect: float  # a pixel's length along the second axis, over that along the first


def metric_options(labels: Labels) -> dict[str, Any]:
    """The arguments of the `DiceMetric` for `validate`. Without `num_classes`, it gets one region at a time."""
    return {"include_background": False, "num_classes": len(labels.values) + 1} if labels.exclusive else {}


def validate(
    job: Job,
    task: Task,
    model: nn.Module,
    patch: tuple[int, ...],
    metric: Any,
    softmax: bool = False,
    stock: bool = False,
) -> tuple[list[float | None], Preview | None]:
    """Each region's mean Dice over the cases that contain it, and a view of this rank's first case.

    If the job is asked to stop, the remaining cases are left out.
    """
    regions, preview = len(task.labels.regions), None
    sums, counts = torch.zeros(regions, dtype=torch.float64), torch.zeros(regions)
    segment = Segmenter(model.eval(), task.labels, patch, softmax, stock=stock)
    with job.sharing_errors(), explaining_failures("validating", "pass a larger --spacing, or a smaller --patch-size"):
        for case in task.held_out:
            try:
                predicted = segment.restore(segment.infer(case.image, case.placement), case.placement)
            except UserError as error:
                raise UserError(f"{case.name} {error}; try a lower --lr") from None
            preview = preview or _preview(task, case, predicted)
            scores = _dice(metric, predicted, case.label if case.scan_label is None else case.scan_label, task.labels)
            sums += scores.nan_to_num()
            counts += ~scores.isnan()
            if job.stop_signal:
                break
    # Not `aggregate`: MONAI's, which --stock has, hangs if a rank holds no case.
    pairs = zip(job.all_reduce_sum(sums.tolist()), job.all_reduce_sum(counts.tolist()), strict=True)
    return [total / count if count else None for total, count in pairs], preview


def mean_dice(scores: list[float | None]) -> float | None:
    present = [score for score in scores if score is not None]
    return float(np.mean(present)) if present else None


def _dice(metric: Any, predicted: np.ndarray, truth: np.ndarray, labels: Labels) -> Tensor:
    """One score per region, which is NaN if the label lacks it."""
    predicted = predicted.astype(truth.dtype, copy=False)
    if labels.ignored is not None:  # the last class, which belongs to no region
        predicted = np.where(truth == len(labels.values), truth, predicted)
    if truth.flags.f_contiguous and not truth.flags.c_contiguous:  # as files are, and Dice does not mind the order
        predicted, truth = predicted[0].T[None], truth[0].T[None]

    def score(*maps: np.ndarray) -> Tensor:
        return metric(*(torch.from_numpy(np.ascontiguousarray(each))[None] for each in maps))[0]

    metric.reset()
    if metric.num_classes:
        return score(predicted, truth)[: len(labels.regions)]
    members = (row.nonzero()[:, 0].tolist() for row in labels.membership())
    return torch.cat([score(*(_mask(each, classes) for each in (predicted, truth))) for classes in members])


def _mask(label: np.ndarray, classes: list[int]) -> np.ndarray:
    return (number_labels(label, classes) > 0).view(np.uint8)


def _preview(task: Task, case: Case, predicted: np.ndarray) -> Preview:
    """Across the axis with the fewest voxels, the slice with the most foreground."""
    if case.placement is not None:
        predicted = case.placement.labels_to_network(predicted)
    views, spacing = [case.image[0], predicted[0], case.label[0]], list(task.plan.spacing or (1, 1, 1))
    if views[0].ndim == 3:
        axis = int(np.argmin(views[0].shape))
        best = int(np.moveaxis(views[2] > 0, axis, 0).sum((1, 2)).argmax())
        views = [volume.take(best, axis) for volume in views]
        del spacing[axis]
    membership = task.labels.membership().numpy()
    last_region = (membership * np.arange(1, len(membership) + 1)[:, None]).max(0)
    return Preview(case.name, views[0], last_region[views[1]], last_region[views[2]], spacing[1] / spacing[0])
