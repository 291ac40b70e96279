"""What a loader does differently in a process group. It never talks to the other ranks, so one rank may run alone."""

from __future__ import annotations

import copy
from typing import Any

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, DistributedSampler, RandomSampler

from fastcore.data._augment.batch import sources
from fastcore.data._resuming.random_state import Counted, diverge, is_stateful
from fastcore.data._shard import Share, in_group


def samplers_of(loader: DataLoader[Any]) -> list[Any]:
    """The loader's sampler of batches, and each one that it wraps."""
    samplers = [loader._index_sampler]
    while (inner := getattr(samplers[-1], "sampler", None)) is not None and all(inner is not s for s in samplers):
        samplers.append(inner)
    return samplers


def distributed_samplers(loader: DataLoader[Any]) -> list[DistributedSampler[Any]]:
    return [sampler for sampler in samplers_of(loader) if isinstance(sampler, DistributedSampler)]


def _shares(loader: DataLoader[Any]) -> list[Share[Any]]:
    found = (part if isinstance(part, Share) else getattr(part, "data", None) for part in sources(loader.dataset))
    return [share for share in found if isinstance(share, Share) and share.world_size > 1]


def data_rank(loader: DataLoader[Any]) -> int:
    """Ranks that were told to read the same cases, as for a model split across them, count as one."""
    if not in_group():
        return 0
    told = [sampler.rank for sampler in distributed_samplers(loader) if sampler.num_replicas > 1]
    return [*told, *(share.rank for share in _shares(loader)), dist.get_rank()][0]


def prepare_samplers(loader: DataLoader[Any], rank_seeds: bool) -> None:
    shares = _shares(loader)
    for sampler in distributed_samplers(loader):
        if shares and sampler.num_replicas > 1:
            raise ValueError(
                f"the data set holds one rank's share, from shard(), and {type(sampler).__name__} would divide it "
                "again, so most cases would go unused; drop the sampler (in Lightning, use_distributed_sampler=False)"
            )
        if type(sampler.epoch) is int and sampler.epoch == 0 and not is_stateful(sampler):
            sampler.epoch = Counted(0)
    # With one order on every rank, the same cases would meet in a step in every epoch.
    for shuffler in samplers_of(loader) if shares and rank_seeds and data_rank(loader) else ():
        if isinstance(shuffler, RandomSampler):
            shuffler.generator = copy.deepcopy(shuffler.generator or torch.default_generator)
            diverge([shuffler.generator], data_rank(loader))


def count_epoch(samplers: list[Any]) -> None:
    """Called once a pass has drawn its order, so that the samplers' own state says which epoch comes next."""
    for sampler in samplers if in_group() else ():
        if isinstance(getattr(sampler, "epoch", None), Counted):
            sampler.epoch = Counted(sampler.epoch + 1)
