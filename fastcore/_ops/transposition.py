"""Copies between layouts: channels first and channels last, or an image and its tokens.

torch reads such a copy one element at a time, which takes several times as long as a plain one.
"""

from __future__ import annotations

import functools
import math
from typing import Any

import torch
from torch import Tensor

from fastcore._compat.tracing import is_plain_eager
from fastcore._ops.buffers import new_empty
from fastcore._ops.memory import is_unreadable
from fastcore._ops.select import cpu_implementation, extension, threads

MIN_ELEMENTS = 1 << 15
MIN_SIDE = 8  # of each matrix. A thinner one leaves most of a vector empty

Sizes = tuple[int, ...]


def contiguous(tensor: Tensor) -> Tensor:
    """`tensor.contiguous()`, with its graph."""
    if tensor.is_contiguous() or not _is_compiled(tensor):
        return tensor.contiguous()
    return _Contiguous.apply(tensor)


def with_strides(tensor: Tensor, strides: Sizes) -> Tensor:
    """A copy with these strides."""
    output = tensor.new_empty_strided(tensor.shape, strides)
    is_compiled = _is_compiled(tensor) and not (tensor.requires_grad and torch.is_grad_enabled())
    return _copy(tensor, output) if is_compiled else output.copy_(tensor)


class _Contiguous(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor) -> Tensor:
        return _copy(tensor, new_empty(tensor, tensor.shape))

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> Tensor:
        return upstream


def _is_compiled(tensor: Tensor) -> bool:
    is_usual = is_plain_eager(tensor) and tensor.is_cpu and tensor.dtype == torch.float32
    return is_usual and tensor.numel() >= MIN_ELEMENTS and not is_unreadable(tensor)


def _copy(source: Tensor, output: Tensor) -> Tensor:
    kernels, matrices = (
        cpu_implementation("transposition"),
        _as_matrices(source.shape, source.stride(), output.stride()),
    )
    if not (kernels and matrices):
        return output.copy_(source)
    kernels.transpose(source.as_strided(*matrices), output.as_strided([output.numel()], [1]))
    return output


@functools.lru_cache(maxsize=1024)
def _as_matrices(shape: Sizes, strides: Sizes, wanted: Sizes) -> tuple[Sizes, Sizes] | None:
    """The shape and the strides of a batch of matrices whose transposes have the wanted layout, if there is one."""
    runs: list[tuple[int, int]] = []  # of axes that follow each other in both layouts, the innermost first
    for step, size, stride in sorted(zip(wanted, shape, strides, strict=True)):
        if size > 1 and step != math.prod(length for length, _ in runs):
            return None
        if runs and stride == math.prod(runs[-1]):
            runs[-1] = runs[-1][0] * size, runs[-1][1]
        elif size > 1:
            runs.append((size, stride))
    if len(runs) not in (2, 3):
        return None
    (rows, pitch), (columns, step), (batch, apart) = [*runs, (1, 0)][:3]
    return ((batch, rows, columns), (apart, pitch, 1)) if step == 1 and min(rows, columns) >= MIN_SIDE else None


def reference_transpose(matrices: Tensor, output: Tensor) -> None:
    output.copy_(matrices.mT.flatten())


def cpu_transpose(matrices: Tensor, output: Tensor) -> None:
    extension().transpose(matrices, output, threads())
