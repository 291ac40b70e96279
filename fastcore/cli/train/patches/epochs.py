"""Turns a task's cases into batches of augmented patches."""

from __future__ import annotations

import itertools
import math
from collections import deque
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils.data import SubsetRandomSampler

from fastcore._compat import datasets as stock_data
from fastcore.cli.common.job import Job
from fastcore.cli.train.cases.task import Task
from fastcore.cli.train.patches.augmentation import augmentation, random_crop
from fastcore.cli.train.patches.cache import cached_dataset
from fastcore.data import ThreadDataLoader, shard


def patch_loader(task: Task, config: dict[str, Any], cache: Path | None, job: Job) -> Any:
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
    batching: dict[str, Any] = {
        "batch_size": batch_size,
        "sampler": sampler,
        "generator": generator,
        "drop_last": drop_last,
    }
    if config["stock"]:
        return ReplayingLoader(stock_data.ThreadDataLoader(dataset, **batching))
    # Each rank already has its own seed. Not adding another gives it the same batches as with --stock.
    return ThreadDataLoader(dataset, rank_seeds=False, **batching)


def epoch_cases(counts: Sequence[int], rank: int, ranks: int) -> list[int]:
    """For each of this rank's patches in an epoch, the index of its case in the rank's shard.

    `counts` has the number of patches of every case. A shard with fewer patches repeats some, so that all ranks take
    the same number of steps.
    """
    shards = [shard(counts, rank=other, world_size=ranks) for other in range(ranks)]
    local, longest = np.repeat(range(len(shards[rank])), shards[rank]), max(map(sum, shards))
    return local[np.arange(longest) * len(local) // longest].tolist()


class ReplayingLoader:
    """Makes MONAI's loader resumable. It cannot save its position, so earlier batches are made again and dropped."""

    def __init__(self, loader: stock_data.MonaiDataLoader) -> None:
        self._loader, self._delivered, self._made = loader, 0, 0

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> Iterator[Any]:
        epochs, batches = divmod(self._delivered - self._made, len(self))
        for _ in range(epochs):
            deque(self._loader, maxlen=0)
        for batch in itertools.islice(self._loader, batches, None):
            self._made = self._delivered = self._delivered + 1
            yield batch
        if self._delivered % len(self) or self._made == 0:
            raise RuntimeError("MONAI's loader ended the epoch early, as it does after an error in a transform")

    def state_dict(self) -> dict[str, int]:
        return {"version": 1, "delivered": self._delivered}

    def load_state_dict(self, state: dict[str, int]) -> None:
        self._delivered = state["delivered"]
