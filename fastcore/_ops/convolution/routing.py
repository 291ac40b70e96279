"""Decides whether a layer runs in fastcore's kernels or in torch's.

The rule reads only the arguments, the instruction set and, as torch's does, whether there are several threads. Timing
the candidates would let two runs of a script round differently.
"""

from __future__ import annotations

import math

import torch
from torch import Tensor

from fastcore._compat.tracing import is_plain_eager, is_recording
from fastcore._ops.convolution.spec import NO_TORCH_PASSES, Geometry, TorchPasses
from fastcore._ops.select import cpu_implementation, extension, threads

LARGEST_KERNEL = 7
_FEWEST_MULTIPLICATIONS = 1 << 21  # below this, the calls through Python cost more than the kernels save


def fallback_reason(input: Tensor, weight: Tensor, bias: Tensor | None, geometry: Geometry) -> str | None:
    """Why torch should run this layer, or None if fastcore's kernels should."""
    tensors = (input, weight) if bias is None else (input, weight, bias)
    if is_recording():
        return "it is being compiled or traced"
    if not all(tensor.is_cpu for tensor in tensors):
        return "it is not on the CPU"
    if torch.is_autocast_enabled("cpu"):
        return "autocast is on"
    if any(tensor.dtype != torch.float32 for tensor in tensors):
        return "it is not in float32"
    if not all(
        is_plain_eager(tensor) and tensor.layout == torch.strided and not tensor.is_nested for tensor in tensors
    ):
        return "its tensors are not plain"
    if not _is_covered(input.shape, weight.shape, geometry) or (
        bias is not None and bias.shape != (weight.shape[0 if not geometry.transposed else 1],)
    ):
        return "its shapes, stride or padding are unusual"
    if not cpu_implementation("convolution"):
        return "the cpp backend is not in use"
    return _why_torch_is_as_fast(input.shape, weight.shape, geometry, extension().isa())


def _is_covered(input: torch.Size, weight: torch.Size, geometry: Geometry) -> bool:
    """Whether the kernels take these shapes. Invalid ones are left to torch, which explains what is wrong."""
    stride, padding, transposed, output_padding = geometry
    if len(input) not in (4, 5) or {len(weight) - 2, len(stride), len(padding), len(output_padding)} != {
        len(input) - 2
    }:
        return False
    return (
        input[1] == weight[0 if transposed else 1]
        and all(
            s in (1, 2) and 0 <= p < k <= LARGEST_KERNEL and 0 <= extra < (s if transposed else 1)
            for k, s, p, extra in zip(weight[2:], stride, padding, output_padding, strict=True)
        )
        and min(*input, *geometry.output_shape(input, weight)) > 0
    )


def _why_torch_is_as_fast(input: torch.Size, weight: torch.Size, geometry: Geometry, isa: str) -> str | None:
    if isa not in ("avx2", "avx512"):
        return "this CPU has no AVX2"
    if _positions(input, weight, geometry) * math.prod(weight) < _FEWEST_MULTIPLICATIONS:
        return "it is tiny"
    if max(*weight[2:], *geometry.stride) == 1 and (
        min(weight[:2]) >= (128 if isa == "avx512" else 64) or threads() == 1 or _torch_unfolds(input, weight)
    ):
        return "it is a plain matrix product"
    if isa == "avx512" and max(weight[2:]) > 3 and weight[0] == 16 <= weight[1] and not geometry.transposed:
        return "oneDNN suits a large kernel with one vector of output channels"
    return None


def passes_left_to_torch(input: torch.Size, weight: torch.Size, geometry: Geometry, isa: str) -> TorchPasses:
    """For a layer that fastcore runs: the passes at which torch is faster.

    oneDNN skips the taps that fall on the padding, which are many if the kernel is large or the image small. The
    weight's gradient always stays with fastcore.
    """
    if geometry.transposed or max(weight[2:]) == 1 or _torch_unfolds(input, weight):
        return NO_TORCH_PASSES
    is_small = _positions(input, weight, geometry) < (400 if len(input) == 5 else 1024)
    is_wide = min(weight[:2]) >= 32
    if max(weight[2:]) <= 3:
        both = isa == "avx2" and is_small and is_wide and max(geometry.stride) == 1
    elif isa == "avx2":
        return TorchPasses(output=weight[0] >= 16, input_gradient=weight[1] >= 16)
    else:
        both = is_wide and max(input[2:]) <= 8
    return TorchPasses(both, both)


def _positions(input: torch.Size, weight: torch.Size, geometry: Geometry) -> int:
    """How many times each weight is used."""
    grid = input if geometry.transposed else geometry.output_shape(input, weight)
    return grid[0] * math.prod(grid[2:])


def _torch_unfolds(input: torch.Size, weight: torch.Size) -> bool:
    """Whether torch passes over oneDNN for `slow_conv3d`, which copies the input once for each tap."""
    return len(input) == 5 and input[0] == 1 and max(weight[2:]) <= 3 and math.prod(input[:4]) <= 20480
