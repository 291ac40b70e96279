"""Turns a task's cases into batches of augmented patches."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from monai import transforms
from torch.utils.data import SubsetRandomSampler

from fastcore.cli._errors import UserError
from fastcore.cli._job import Job
from fastcore.cli._task import Task
from fastcore.data import shard

STRIDE = 4  # the UNet halves each axis twice
KEYS = ("image", "label")


@dataclass(frozen=True)
class Patches:
    """The arguments for a cached data set and its loader, whether those are fastcore's or MONAI's."""

    cases: list[dict[str, torch.Tensor]]
    transform: transforms.Compose
    batching: dict[str, Any]  # the loader's arguments


def patch_size(task: Task, given: Sequence[int] | None) -> tuple[int, ...]:
    """The size that the user gave, or else the median case's, rounded down and capped."""
    median = np.median([case.shape[1:] for case in task.all_training], axis=0)
    if not given:
        cap = 48 if len(median) == 3 else 192  # a step on two CPU cores stays under half a second
        return tuple(max(2 * STRIDE, min(cap, int(size) // 8 * 8)) for size in median)
    if len(given) not in (1, len(median)) or any(size % STRIDE or size < 2 * STRIDE for size in given):
        raise UserError(
            f"--patch-size needs 1 or {len(median)} sizes, each a multiple of {STRIDE} from {2 * STRIDE} up; "
            f"got {' '.join(map(str, given))}"
        )
    return tuple(given) * (len(median) // len(given))


def plan_patches(task: Task, patch: tuple[int, ...], batch_size: int, seed: int, job: Job) -> Patches:
    """Set up the augmentation and sampling. An epoch takes as many patches from each case as would tile it."""
    classes = len(task.labels.values) + 1
    # An ignored voxel is a patch's centre only in a case that has no other.
    ratios = None if task.labels.ignored is None else [1.0] * (classes - 1) + [1e-9]
    pipeline = transforms.Compose(
        [
            transforms.SpatialPadd(KEYS, patch),
            # Centring crops on each class in turn keeps a small structure in a large scan from being missed.
            transforms.ClassesToIndicesd("label", num_classes=classes, max_samples_per_class=2000),
            transforms.RandCropByLabelClassesd(
                KEYS, "label", patch, ratios, indices_key="label_cls_indices", warn=False
            ),
            transforms.RandScaleIntensityd("image", factors=0.1, prob=0.5),
            transforms.RandShiftIntensityd("image", offsets=0.1, prob=0.5),
        ]
    )
    cases = [{"image": torch.from_numpy(case.image), "label": torch.from_numpy(case.label)} for case in task.training]
    counts = [max(1, math.prod(case.shape[1:]) // math.prod(patch)) for case in task.all_training]
    # The generator seeds the transforms too, so each rank has its own order and augmentation.
    generator = torch.Generator().manual_seed(seed + job.rank * 0x9E3779B9)
    sampler = SubsetRandomSampler(epoch_cases(counts, job.rank, job.world_size), generator)
    # A last batch of one or two patches would upset batch norm.
    drop_last = len(sampler) >= batch_size
    batching = {"batch_size": batch_size, "sampler": sampler, "generator": generator, "drop_last": drop_last}
    return Patches(cases, pipeline, batching)


def epoch_cases(counts: Sequence[int], rank: int, ranks: int) -> list[int]:
    """For each of this rank's patches in an epoch, the index of its case in the rank's shard.

    `counts` has the number of patches of every case. A shard with fewer patches repeats some, so that all ranks take
    the same number of steps.
    """
    shards = [shard(counts, rank=other, world_size=ranks) for other in range(ranks)]
    local, longest = np.repeat(range(len(shards[rank])), shards[rank]), max(map(sum, shards))
    return local[np.arange(longest) * len(local) // longest].tolist()
