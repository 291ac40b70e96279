"""Large CPU tensors whose memory is used again once they are freed.

glibc hands a large block back to the kernel at once, so each training step faults in and clears all its activations
anew. On a virtual machine that can take a quarter of the step. The blocks here add up to at most 1.5 times the most
that was in use at once, and the kernel takes the pages of idle ones back when it runs short. They come from torch's
allocator, so that a tensor can be resized, shared and saved like any other.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import math
import mmap
import os
import sys
from collections.abc import Sequence

import torch
from torch import Tensor, UntypedStorage

from fastcore._compat.storage import CAN_RECYCLE, recycle_when_freed
from fastcore._compat.tracing import is_plain_eager

MIN_BYTES = 4 << 20
_HEADROOM = 1.5  # a block serves only its own size, and a step's large and small tensors peak at different moments


class _Pool:
    """A tensor may be freed on any thread at any moment, so there is no lock, and each change is one atomic call."""

    def __init__(self) -> None:
        self.idle: list[UntypedStorage] = []  # oldest first
        self.in_use: dict[object, int] = {}  # the sizes
        self.peak = 0

    def take(self, size: int) -> UntypedStorage:
        block = self._reuse(size) or _advised(UntypedStorage(size, device="cpu"), "MADV_HUGEPAGE")
        if not CAN_RECYCLE:  # huge pages still spare most of the faults
            return block
        self.in_use[key := object()] = size
        used = sum(self.in_use.copy().values())
        self.peak = max(self.peak, used)
        with contextlib.suppress(IndexError):  # another thread emptied the list
            while used + sum(map(len, self.idle)) > _HEADROOM * self.peak:
                del self.idle[0]
        recycle_when_freed(block, functools.partial(self.give_back, key))
        return block

    def give_back(self, key: object, block: UntypedStorage) -> None:
        if self.in_use.pop(key) == len(block) and block.resizable() and not block.is_shared():  # as it was handed out
            self.idle.append(_advised(block, "MADV_FREE"))
        # `ulimit -d` and `-v` count idle blocks too, and torch's own tensors could not take their place.
        limits = (resource.getrlimit(each)[0] for each in (resource.RLIMIT_DATA, resource.RLIMIT_AS))
        if any(limit != resource.RLIM_INFINITY for limit in limits):
            self.idle.clear()

    def _reuse(self, size: int) -> UntypedStorage | None:
        for block in self.idle[::-1]:
            if len(block) == size:
                with contextlib.suppress(ValueError):  # another thread took it
                    self.idle.remove(block)
                    return block
        return None


_pool = _Pool()


def new_empty(like: Tensor, shape: Sequence[int]) -> Tensor:
    """`like.new_empty(shape)`."""
    flat = _flat(like, math.prod(shape))
    return like.new_empty(shape) if flat is None else flat.resize_(shape)


def empty_like(like: Tensor) -> Tensor:
    """`torch.empty_like(like)`."""
    if (flat := _flat(like, like.numel())) is None:
        return torch.empty_like(like)
    return flat.as_strided_(like.shape, torch.empty_like(like, device="meta").stride())


def release() -> None:
    """Free every block that no tensor uses."""
    _pool.idle.clear()
    _pool.peak = 0


def _flat(like: Tensor, count: int) -> Tensor | None:
    size = count * like.itemsize
    is_pooled = size >= MIN_BYTES and like.is_cpu and is_plain_eager(like) and sys.platform == "linux"
    return like.new_empty(0).set_(_pool.take(size)) if is_pooled else None


def _advised(block: UntypedStorage, advice: str) -> UntypedStorage:
    """Only the whole pages, since the allocator keeps its records next to the block. An error does no harm."""
    start, end = block.data_ptr() + -block.data_ptr() % mmap.PAGESIZE, block.data_ptr() + len(block)
    if hasattr(mmap, advice):
        _libc.madvise(ctypes.c_void_p(start), ctypes.c_size_t(end - end % mmap.PAGESIZE - start), getattr(mmap, advice))
    return block


if sys.platform == "linux":
    import resource

    _libc = ctypes.PyDLL(None)
    os.register_at_fork(before=release)  # or the parent would copy each page that it writes to
