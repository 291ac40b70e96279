"""The pool behind large CPU tensors, which spares each step their page faults. csrc/pool/ says how it works.

It always serves fastcore's own outputs. While the patch is installed or an accelerated network exists, it serves all.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fastcore._compat.tracing import is_plain_eager
from fastcore._ops.select import extension

MIN_BYTES = 1 << 20  # of an output that asks for the pool

_users: set[object] = set()


@functools.cache
def pool() -> Any:
    """The extension, if it has a pool on this platform."""
    return extension() if hasattr(extension(), "pool_all") else None


def serve_all() -> Callable[[], None]:
    """Have every large CPU tensor come from the pool, until the returned function is called."""

    def stop() -> None:
        _users.discard(stop)
        if pool() and not _users:
            pool().pool_all(False)
            release()

    _users.add(stop)
    if pool():
        pool().pool_all(True)
    return stop


def new_empty(like: Tensor, shape: Sequence[int]) -> Tensor:
    """`like.new_empty(shape)`."""
    if not _users and is_plain_eager(like) and like.is_cpu:
        _ask(math.prod(shape) * like.itemsize)
    return like.new_empty(shape)


def new_batch(like: Tensor, shape: Sequence[int], is_channels_last: bool) -> Tensor:
    """`new_empty`, for 2-D or 3-D images on the CPU in eager mode."""
    if not is_channels_last:
        return new_empty(like, shape)
    return allocate(shape, like.dtype, like.device, torch.channels_last if len(shape) == 4 else torch.channels_last_3d)


def allocate(
    shape: Sequence[int], dtype: torch.dtype, device: torch.device, memory_format: torch.memory_format | None = None
) -> Tensor:
    """`torch.empty`, in eager mode."""
    if not _users and device.type == "cpu":
        _ask(math.prod(shape) * dtype.itemsize)
    return torch.empty(shape, dtype=dtype, device=device, memory_format=memory_format)


def empty_like(like: Tensor) -> Tensor:
    """`torch.empty_like(like)`."""
    if not _users and is_plain_eager(like) and like.is_cpu:
        _ask(like.nbytes)
    return torch.empty_like(like)


def release() -> None:
    """Free all memory that no tensor uses."""
    if pool():
        pool().pool_release()


def _ask(nbytes: int) -> None:
    if nbytes >= MIN_BYTES and pool():
        pool().pool_next()
