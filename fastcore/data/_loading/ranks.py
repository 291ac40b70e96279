"""What a loader does differently in a process group. It never talks to the other ranks, so one rank may run alone."""

from __future__ import annotations

import copy
from typing import Any

import torch
import torch.distributed as dist
from torch.utils.data import DistributedSampler, RandomSampler

from fastcore._compat.dataloader import samplers_of
from fastcore._compat.datasets import TorchDataLoader
from fastcore._distributed import in_group
from fastcore._targets.monai.batches import sources
from fastcore.data._resuming.random_state import Counted, is_stateful, reseed_for_rank
from fastcore.data._shard import Share


def distributed_samplers(loader: TorchDataLoader[Any]) -> list[DistributedSampler[Any]]:
    return [sampler for sampler in samplers_of(loader) if isinstance(sampler, DistributedSampler)]


def _shards(loader: TorchDataLoader[Any]) -> list[Share[Any]]:
    """The results of `shard` that the loader's data set holds."""
    found = (part if isinstance(part, Share) else getattr(part, "data", None) for part in sources(loader.dataset))
    return [shard for shard in found if isinstance(shard, Share) and shard.world_size > 1]


def data_rank(loader: TorchDataLoader[Any]) -> int:
    """The rank that the sampler or shard was given, or else the process's.

    So ranks that read the same cases, as for a model split across them, count as one.
    """
    if not in_group():
        return 0
    given = [sampler.rank for sampler in distributed_samplers(loader) if sampler.num_replicas > 1]
    return [*given, *(shard.rank for shard in _shards(loader)), dist.get_rank()][0]


def prepare_samplers(loader: TorchDataLoader[Any], rank_seeds: bool) -> None:
    """Have distributed samplers advance their own epochs, and give each rank's shard a shuffle of its own."""
    shards = _shards(loader)
    for sampler in distributed_samplers(loader):
        if shards and sampler.num_replicas > 1:
            raise ValueError(
                f"the data set holds one rank's share, from shard(), and {type(sampler).__name__} would divide it "
                "again, so most cases would go unused; drop the sampler (in Lightning, use_distributed_sampler=False)"
            )
        if type(sampler.epoch) is int and sampler.epoch == 0 and not is_stateful(sampler):
            sampler.epoch = Counted(0)
    # With one order on every rank, the same cases would meet in a step in every epoch.
    for shuffler in samplers_of(loader) if shards and rank_seeds and data_rank(loader) else ():
        if isinstance(shuffler, RandomSampler):
            shuffler.generator = copy.deepcopy(shuffler.generator or torch.default_generator)
            reseed_for_rank([shuffler.generator], data_rank(loader))
