"""What the targets must know of torch's private state."""

from __future__ import annotations

from collections.abc import Callable

import torch


def is_in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def default_store() -> torch.distributed.Store:
    """The key-value store of the process group. Unlike a collective, using it waits for no other rank."""
    return torch.distributed.distributed_c10d._get_default_store()


def cross_entropy_kernel() -> tuple[Callable[..., torch.Tensor], int]:
    """What `F.cross_entropy` calls, with the tensors, a reduction's number and the last two options; and the mean's."""
    return torch._C._nn.cross_entropy_loss, torch.nn._reduction.get_enum("mean")
