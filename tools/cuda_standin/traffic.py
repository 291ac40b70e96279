"""Counts the bytes of device memory that kernels read and write.

A kernel is taken to read each address once, as it would with a perfect cache. One of torch's reads all of its
arguments and writes all of its results. Triton's are followed in the interpreter. CuPy's are opaque: see `add`.
"""

from __future__ import annotations

import contextlib
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

_counts: list[list[int]] = []
_touched: dict[tuple[str, int], list[np.ndarray]] = defaultdict(list)  # by the running Triton kernel


@contextlib.contextmanager
def counting() -> Iterator[list[int]]:
    """Gives a list that gets each kernel's bytes."""
    _counts.append([])
    try:
        yield _counts[-1]
    finally:
        _counts.pop()


def add(size: int) -> None:
    """Count a kernel's bytes. A caller that knows what a CuPy kernel reads can do so too."""
    for each in _counts:
        each.append(size)


def add_tensors(tensors: Iterable[Any]) -> None:
    if _counts:
        add(sum(_distinct_bytes(each) for each in tensors if each.is_cuda))


def _distinct_bytes(tensor: Any) -> int:
    return tensor.itemsize * math.prod(size for size, step in zip(tensor.shape, tensor.stride(), strict=True) if step)


def touch(access: str, addresses: np.ndarray, mask: np.ndarray, itemsize: int) -> None:
    if _counts:
        _touched[access, itemsize].append(addresses[np.broadcast_to(mask, addresses.shape).astype(bool)])


def end_kernel() -> None:
    add(sum(itemsize * len(np.unique(np.concatenate(each))) for (_, itemsize), each in _touched.items()))
    _touched.clear()
