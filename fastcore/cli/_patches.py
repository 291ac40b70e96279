"""Turns a task's cases into batches of augmented patches."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np
import torch
from monai import transforms
from torch.utils.data import SubsetRandomSampler

from fastcore.cli._errors import UserError
from fastcore.cli._task import Task
from fastcore.data import CacheDataset, ThreadDataLoader

STRIDE = 4  # the UNet halves each axis twice
KEYS = ("image", "label")


def patch_size(task: Task, given: Sequence[int] | None) -> tuple[int, ...]:
    """The size that the user gave, or else the median case's, rounded down and capped."""
    median = np.median([case.label.shape[1:] for case in task.training], axis=0)
    if not given:
        cap = 48 if len(median) == 3 else 192  # a step on two CPU cores stays under half a second
        return tuple(max(2 * STRIDE, min(cap, int(size) // 8 * 8)) for size in median)
    if len(given) not in (1, len(median)) or any(size % STRIDE or size < 2 * STRIDE for size in given):
        raise UserError(
            f"--patch-size needs 1 or {len(median)} sizes, each a multiple of {STRIDE} from {2 * STRIDE} up; "
            f"got {' '.join(map(str, given))}"
        )
    return tuple(given) * (len(median) // len(given))


def patch_loader(task: Task, patch: tuple[int, ...], batch_size: int, seed: int) -> ThreadDataLoader:
    """An epoch has as many patches from each case as would tile it, so it sees about every voxel once."""
    pipeline = transforms.Compose(
        [
            transforms.SpatialPadd(KEYS, patch),
            # Centring crops on each class in turn keeps a small structure in a large scan from being missed.
            transforms.ClassesToIndicesd("label", num_classes=len(task.classes) + 1, max_samples_per_class=2000),
            transforms.RandCropByLabelClassesd(KEYS, "label", patch, indices_key="label_cls_indices", warn=False),
            transforms.RandScaleIntensityd("image", factors=0.1, prob=0.5),
            transforms.RandShiftIntensityd("image", offsets=0.1, prob=0.5),
        ]
    )
    cases = [{"image": torch.from_numpy(case.image), "label": torch.from_numpy(case.label)} for case in task.training]
    dataset = CacheDataset(cases, pipeline, progress=False)
    counts = [max(1, case.label.size // math.prod(patch)) for case in task.training]
    generator = torch.Generator().manual_seed(seed)
    sampler = SubsetRandomSampler(np.repeat(range(len(cases)), counts).tolist(), generator)
    # A last batch of one or two patches would upset batch norm.
    drop_last = len(sampler) >= batch_size
    return ThreadDataLoader(dataset, batch_size=batch_size, sampler=sampler, generator=generator, drop_last=drop_last)
