"""Large CPU tensors whose memory is used again once they are freed.

glibc hands a large block back to the kernel at once, so each training step faults in and clears all its activations
anew. On a virtual machine that can take a quarter of the step. The blocks here add up to little more than the most that
was in use at once, and the kernel takes the pages of idle ones back when it runs short.
"""

from __future__ import annotations

import contextlib
import math
import mmap
import os
import sys
import weakref
from collections.abc import Sequence

import torch
from torch import Tensor

from fastcore._compat.tracing import is_plain_eager

MIN_BYTES = 4 << 20
_HUGE_PAGE = 2 << 20
_HEADROOM = 1.25  # a step's large and small tensors peak at different moments


class _Pool:
    """A tensor may be freed on any thread at any moment, so there is no lock, and each change is one atomic call."""

    def __init__(self) -> None:
        self.idle: list[mmap.mmap] = []  # oldest first
        self.in_use: set[mmap.mmap] = set()
        self.peak = 0  # bytes in use

    def take(self, size: int) -> mmap.mmap:
        block = self._reuse(size)
        if block is None:
            block = mmap.mmap(-1, size + -size % _HUGE_PAGE, mmap.MAP_PRIVATE)
            _advise(block, "MADV_HUGEPAGE")
        self.in_use.add(block)
        used = sum(map(len, self.in_use.copy()))
        self.peak = max(self.peak, used)
        with contextlib.suppress(IndexError):  # another thread emptied the list
            while used + sum(map(len, self.idle)) > _HEADROOM * self.peak:
                del self.idle[0]
        return block

    def give_back(self, block: mmap.mmap) -> None:
        _advise(block, "MADV_FREE")
        self.in_use.remove(block)
        self.idle.append(block)

    def _reuse(self, size: int) -> mmap.mmap | None:
        fitting = [block for block in self.idle[::-1] if size <= len(block) <= 2 * size]
        for block in sorted(fitting, key=len):
            with contextlib.suppress(ValueError):  # another thread took it
                self.idle.remove(block)
                return block
        return None


_pool = _Pool()


def new_empty(like: Tensor, shape: Sequence[int]) -> Tensor:
    """`like.new_empty(shape)`, except that the storage of a large CPU tensor cannot be resized."""
    flat = _flat(like, math.prod(shape))
    return like.new_empty(shape) if flat is None else flat.resize_(shape)


def empty_like(like: Tensor) -> Tensor:
    """`torch.empty_like(like)`, with the same exception."""
    flat = _flat(like, like.numel())
    if flat is None:
        return torch.empty_like(like)
    return flat.as_strided_(like.shape, torch.empty_like(like, device="meta").stride())


def release() -> None:
    """Unmap every block that no tensor uses."""
    _pool.idle.clear()
    _pool.peak = 0


def _flat(like: Tensor, count: int) -> Tensor | None:
    size = count * like.itemsize
    if not (like.is_cpu and is_plain_eager(like) and size >= MIN_BYTES and sys.platform == "linux"):
        return None
    try:
        block = _pool.take(size)
    except (OSError, OverflowError):  # torch then tries, and raises its own error if there is no memory
        release()
        return None
    lease = memoryview(block)  # which lives as long as the tensor's storage
    weakref.finalize(lease, _pool.give_back, block).atexit = False
    return torch.frombuffer(lease, dtype=like.dtype, count=count)


def _advise(block: mmap.mmap, advice: str) -> None:
    with contextlib.suppress(AttributeError, OSError):  # this Python or this kernel does not know it
        block.madvise(getattr(mmap, advice))


if sys.platform == "linux":
    os.register_at_fork(before=release)  # or the parent would copy each page that it writes to
