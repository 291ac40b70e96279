"""Steps that the ranks of a process group take together, so that one's failure is everyone's."""

from __future__ import annotations

import io
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist


def in_group() -> bool:
    return dist.is_available() and dist.is_initialized()


def own_rank() -> int:
    return dist.get_rank() if in_group() else 0


def world_size() -> int:
    return dist.get_world_size() if in_group() else 1


def gathered(value: Any, gpu: int | None = None) -> list[Any]:
    """Every rank's plain value, in order. `all_gather_object` would unpickle whatever arrives."""
    if world_size() == 1:
        return [value]
    backend = dist.get_backend()
    device = torch.device("cpu")
    if "nccl" in backend and "cpu" not in backend:
        device = torch.device("cuda", torch.cuda.current_device() if gpu is None else gpu)
    torch.save(value, buffer := io.BytesIO())
    own = torch.frombuffer(bytearray(buffer.getvalue()), dtype=torch.uint8).to(device)
    sizes = [int(size) for size in _all_gather(torch.tensor([len(own)]).to(device))]
    parts = _all_gather(torch.nn.functional.pad(own, (0, max(sizes) - len(own))))
    streams = (io.BytesIO(part[:size].cpu().numpy().tobytes()) for part, size in zip(parts, sizes, strict=True))
    return [torch.load(stream, weights_only=True) for stream in streams]


def _all_gather(own: torch.Tensor) -> list[torch.Tensor]:
    parts = [torch.empty_like(own) for _ in range(world_size())]
    dist.all_gather(parts, own)
    return parts


@contextmanager
def together(doing: str, gpu: int | None = None) -> Iterator[None]:
    """Every rank waits at the end of the block. If it raised on any, it raises on all."""
    try:
        yield
    except (Exception, SystemExit) as error:
        gathered(f"{type(error).__name__}: {error}", gpu)
        raise
    for rank, failure in enumerate(gathered(None, gpu)):
        if failure is not None:
            raise RuntimeError(f"rank {rank} failed while {doing}: {failure}")


@contextmanager
def torch_distributed_zero_first(local_rank: int) -> Iterator[None]:
    """A block that rank 0 runs before the others, as for filling a cache. Every rank must enter it.

    If it raises on rank 0, the others raise ``RuntimeError`` without running it. With rank -1, or without a process
    group, it just runs. Given local ranks, the first process of each machine goes first.
    """
    if local_rank == -1 or world_size() == 1:
        yield
        return
    # NCCL hangs if two ranks use one GPU, as they would before the script has chosen its device.
    gpu = None
    if "nccl" in dist.get_backend():
        gpu = torch.cuda.current_device() or local_rank % torch.cuda.device_count()
    with together("going first", gpu):
        if local_rank == 0:
            yield
    if local_rank != 0:
        yield
