"""Turns a task's cases into batches of augmented patches."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils.data import SubsetRandomSampler

from fastcore.cli.common.job import Job
from fastcore.cli.train.cases.task import Task
from fastcore.cli.train.patches.augmentation import augmentation, random_crop
from fastcore.cli.train.patches.cache import cached_dataset
from fastcore.data import shard


@dataclass(frozen=True)
class Patches:
    """The arguments for a loader, whether that is fastcore's or MONAI's."""

    dataset: Any
    batching: dict[str, Any]


def plan_patches(task: Task, config: dict[str, Any], cache: Path | None, job: Job) -> Patches:
    """Fill the cache, and set up the sampling. An epoch takes as many patches from each case as would tile it."""
    patch, batch_size = config["patch_size"], config["batch_size"]
    random = [random_crop(task.labels, patch), *augmentation(config["augment"], task.plan)]
    dataset = cached_dataset(task, patch, random, cache, config["stock"], job)
    counts = [max(1, math.prod(case.shape[1:]) // math.prod(patch)) for case in task.all_training]
    # The generator seeds the transforms too, so each rank has its own order and augmentation.
    generator = torch.Generator().manual_seed(config["seed"] + job.rank * 0x9E3779B9)
    sampler = SubsetRandomSampler(epoch_cases(counts, job.rank, job.world_size), generator)
    # A last batch of one or two patches would upset batch norm.
    drop_last = len(sampler) >= batch_size
    batching = {"batch_size": batch_size, "sampler": sampler, "generator": generator, "drop_last": drop_last}
    return Patches(dataset, batching)


def epoch_cases(counts: Sequence[int], rank: int, ranks: int) -> list[int]:
    """For each of this rank's patches in an epoch, the index of its case in the rank's shard.

    `counts` has the number of patches of every case. A shard with fewer patches repeats some, so that all ranks take
    the same number of steps.
    """
    shards = [shard(counts, rank=other, world_size=ranks) for other in range(ranks)]
    local, longest = np.repeat(range(len(shards[rank])), shards[rank]), max(map(sum, shards))
    return local[np.arange(longest) * len(local) // longest].tolist()
