"""Large CPU tensors whose memory is used again once they are freed.

glibc hands a large block back to the kernel at once, so each training step faults in and clears all its activations
anew. On a virtual machine that can take a quarter of the step. The blocks that are kept here never add up to more than
were once in use together, and the kernel takes their pages back when it runs short.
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

# Oldest first. A tensor may be freed on any thread at any moment, so there is no lock, and each change is one call.
_idle: list[mmap.mmap] = []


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
    _idle.clear()


def _flat(like: Tensor, count: int) -> Tensor | None:
    size = count * like.itemsize
    if not (like.is_cpu and is_plain_eager(like) and size >= MIN_BYTES and sys.platform == "linux"):
        return None
    try:
        block = _reused(size) or _mapped(size)
    except (OSError, OverflowError):  # torch then tries, and raises its own error if there is no memory
        release()
        return None
    lease = memoryview(block)  # which lives as long as the tensor's storage
    weakref.finalize(lease, _keep, block).atexit = False
    return torch.frombuffer(lease, dtype=like.dtype, count=count)


def _reused(size: int) -> mmap.mmap | None:
    for block in sorted(_idle[::-1], key=len):
        if size <= len(block) <= 2 * size:
            with contextlib.suppress(ValueError):  # another thread took it
                _idle.remove(block)
                return block
    return None


def _mapped(size: int) -> mmap.mmap:
    """A new block, in place of idle ones that add up to its size."""
    unmapped = 0
    with contextlib.suppress(IndexError):
        while unmapped < size:
            unmapped += len(_idle.pop(0))
    block = mmap.mmap(-1, size + -size % _HUGE_PAGE, mmap.MAP_PRIVATE)
    _advise(block, "MADV_HUGEPAGE")
    return block


def _keep(block: mmap.mmap) -> None:
    _advise(block, "MADV_FREE")
    _idle.append(block)


def _advise(block: mmap.mmap, advice: str) -> None:
    with contextlib.suppress(AttributeError, OSError):  # this Python or this kernel does not know it
        block.madvise(getattr(mmap, advice))


if sys.platform == "linux":
    os.register_at_fork(before=release)  # or the parent would copy each page that it writes to
