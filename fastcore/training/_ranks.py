"""Blocks that all ranks of a process group enter, so that an error on one rank is raised on all."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from fastcore._distributed import all_gather_values, collective_device_type, get_world_size


@contextmanager
def raise_on_all_ranks(activity: str, device_index: int | None = None) -> Iterator[None]:
    """Every rank waits at the end of the block. If it raised on any, it raises on all."""
    try:
        yield
    except (Exception, SystemExit) as error:
        all_gather_values(f"{type(error).__name__}: {error}", device_index)
        raise
    for rank, failure in enumerate(all_gather_values(None, device_index)):
        if failure is not None:
            raise RuntimeError(f"rank {rank} failed while {activity}: {failure}")


@contextmanager
def torch_distributed_zero_first(local_rank: int) -> Iterator[None]:
    """A block that rank 0 runs before the others, as for filling a cache. Every rank must enter it.

    Args:
        local_rank: this process's rank. Given local ranks, the first process of each machine goes first. With -1, or
            without a process group, the block just runs.

    Returns:
        A context manager. If the block raises on rank 0, the others raise ``RuntimeError`` without running it.
    """
    if local_rank == -1 or get_world_size() == 1:
        yield
        return
    # NCCL hangs if two ranks use one GPU, as they would before the script has chosen its device.
    device_index = None
    if (device_type := collective_device_type()) != "cpu":
        devices = torch.get_device_module(device_type)
        device_index = devices.current_device() or local_rank % devices.device_count()
    with raise_on_all_ranks("going first", device_index):
        if local_rank == 0:
            yield
    if local_rank != 0:
        yield
