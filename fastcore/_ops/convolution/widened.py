"""Runs a bfloat16 or float16 layer in float32, on a CPU where that is faster.

torch's own kernels also multiply exactly, add in float32 and round once, so the results are the same up to that.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fastcore._ops.buffers import new_empty
from fastcore._ops.convolution.spec import Geometry

HALVES = (torch.bfloat16, torch.float16)


@functools.cache
def instructions_for(dtype: torch.dtype) -> str | None:
    """What torch can use here for one of `HALVES`: "matrix" or "vector" instructions, or None."""
    has, name = torch.cpu.get_capabilities().get, "bf16" if dtype == torch.bfloat16 else "fp16"
    if has(f"amx_{name}"):
        return "matrix"
    return "vector" if has(f"avx512_{name}") or not has("avx2") else None  # other architectures may have them


@functools.cache  # passes that share a kernel are found by its identity
class Widened:
    """A kernel of the table, between casts. Autograd saves the narrow tensors, as it does for torch's."""

    def __init__(self, kernel: Any) -> None:
        self.kernel = kernel

    def forward(self, input: Tensor, weight: Tensor, bias: Tensor | None, geometry: Geometry) -> Tensor:
        wide_bias = None if bias is None else bias.float()
        return _cast(self.kernel.forward(_cast(input), _cast(weight), wide_bias, geometry), input.dtype)

    def backward(
        self, upstream: Tensor, input: Tensor, weight: Tensor, geometry: Geometry, needed: Sequence[bool]
    ) -> tuple[Tensor | None, ...]:
        found = self.kernel.backward(_cast(upstream), _cast(input), _cast(weight), geometry, needed)
        return tuple(gradient if gradient is None else _cast(gradient, input.dtype) for gradient in found)


def _cast(tensor: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
    return new_empty(tensor.new_empty(0, dtype=dtype), tensor.shape).copy_(tensor)
