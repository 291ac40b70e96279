"""Divides the cases among the ranks of a job."""

from __future__ import annotations

from collections.abc import Iterator, Sequence, Sized
from typing import Any, TypeVar

from torch.utils.data import DistributedSampler

from fastcore._distributed import get_rank, get_world_size

T = TypeVar("T")


class Share(list[T]):
    """One rank's items. It records the rank, so that a loader can tell that the data is divided already."""

    rank, world_size = 0, 1


def _rank_and_world_size(rank: int | None, world_size: int | None) -> tuple[int, int]:
    if rank is None and world_size is None:
        return get_rank(), get_world_size()
    if rank is None or world_size is None or not 0 <= rank < world_size:
        raise ValueError(
            f"got rank={rank} and world_size={world_size}; pass both, with 0 <= rank < world_size, "
            "or neither to use the process group's"
        )
    return rank, world_size


def shard(data: Sequence[T], *, pad: bool = True, rank: int | None = None, world_size: int | None = None) -> list[T]:
    """Select this rank's share of the items, to build its data set from: ``CacheDataset(shard(cases), transform)``.

    Rank ``r`` gets items ``r``, ``r + world_size`` and so on, so every rank must pass the same items in the same
    order. Outside a process group the share is all of them. The loader then needs no distributed sampler.

    Args:
        data: all the items.
        pad: start again from the first item until all shares have one length, so that all ranks take the same
            number of steps. Pass ``False`` for validation: each item is then in exactly one share, and a share may
            be empty.
        rank, world_size: by default, the process group's.

    Returns:
        A list of this rank's items.

    Example:
        >>> shard("abcde", rank=1, world_size=2), shard("abcde", pad=False, rank=1, world_size=2)
        (['b', 'd', 'a'], ['b', 'd'])
    """
    rank, world_size = _rank_and_world_size(rank, world_size)
    count = len(data)
    end = count + -count % world_size if pad else count
    share = Share(data[index % count] for index in range(rank, end, world_size))
    share.rank, share.world_size = rank, world_size
    return share


class ValidationSampler(DistributedSampler[int]):
    """A ``DistributedSampler`` that neither pads, drops nor shuffles: each case goes to exactly one rank.

    It is for a data set that every rank holds in full. Ranks may get different numbers of cases, or none.

    Args:
        dataset: the whole data set. Only its length is used.
        rank, world_size: by default, the process group's. Outside one, it yields every index.

    Example:
        >>> list(ValidationSampler(range(5), rank=1, world_size=2))
        [1, 3]
    """

    def __init__(self, dataset: Sized, *, rank: int | None = None, world_size: int | None = None) -> None:
        rank, world_size = _rank_and_world_size(rank, world_size)
        whole: Any = dataset
        super().__init__(whole, world_size, rank, shuffle=False)
        self.total_size = len(dataset)
        self.num_samples = len(range(rank, self.total_size, world_size))

    def __iter__(self) -> Iterator[int]:
        return iter(range(self.rank, self.total_size, self.num_replicas))
