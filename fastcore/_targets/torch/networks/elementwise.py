"""Takes ELU, whose exponential is slow in torch, and large concatenations, whose outputs then come from the pool."""

from __future__ import annotations

import functools
import itertools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fastcore._ops import buffers
from fastcore._ops.memory import is_unreadable
from fastcore._ops.norm.spec import ELU, NormSpec, Parameters
from fastcore._ops.select import cpu_implementation
from fastcore._targets.torch.networks.check import checked
from fastcore._targets.torch.networks.state import current, is_dense, takes
from fastcore._tree import as_plain_tensor

MIN_ELU_ELEMENTS = 1 << 15


def _elu(in_place: bool, input: Tensor, alpha: Any = 1, *scales: Any) -> Tensor | None:
    is_usual = (
        input.is_cpu and input.dtype == torch.float32 and not scales and type(alpha) in (int, float) and alpha > 0
    )
    if not (is_usual and input.numel() >= MIN_ELU_ELEMENTS and input.is_contiguous() and cpu_implementation("norm")):
        return None
    # torch checks whether it may write to a tensor before it does so.
    is_guarded = input.is_leaf if input.requires_grad else input.is_inference() != torch.is_inference_mode_enabled()
    if is_unreadable(input) or (in_place and (is_guarded or type(input) is not Tensor)):
        return None
    current.call.note("ELU", True, "ELU op")
    run = functools.partial(_Elu.apply, input if in_place else as_plain_tensor(input), alpha, in_place)
    if not current.call.checker:
        return run()
    return checked(current.call, run, lambda twin: F.elu(twin, alpha), (input,), torch.float64, 1.0)


takes("elu")(functools.partial(_elu, False))
takes("elu_")(functools.partial(_elu, True))


class _Elu(torch.autograd.Function):
    """The norm's loop, with a mean of zero and a variance of one. It saves what torch's node does."""

    @staticmethod
    def forward(ctx: Any, input: Tensor, alpha: float, in_place: bool) -> Tensor:
        kernels: Any = cpu_implementation("norm")
        output = input if in_place else buffers.empty_like(input)
        spec, identity = NormSpec(1, True, True, 0.0, ELU, alpha), input.new_tensor([0, 0, 1])
        kernels.normalize_into(output.view(1, 1, -1), input.view(1, 1, -1), identity, spec, Parameters())
        if in_place:
            ctx.mark_dirty(input)
        ctx.save_for_backward(input)
        ctx.options = alpha, 1, 1, in_place
        return output

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None, None]:
        return torch.ops.aten.elu_backward(upstream, *ctx.options, *ctx.saved_tensors), None, None


@takes("cat")
def _concatenate(tensors: list[Any], dim: int = 0) -> Tensor | None:
    """Only images, along their channels. The values are copied by torch, so there is nothing to check or report."""
    if dim != 1 or not tensors or not all(map(is_dense, tensors)):
        return None
    first = tensors[0]
    if sum(tensor.nbytes for tensor in tensors) < buffers.MIN_BYTES or first.dim() < 4 or not first.is_floating_point():
        return None
    forms = {(t.is_cpu and t.is_contiguous(), t.dtype, t.shape[:1], t.shape[2:]) for t in tensors}
    # With one channel or one voxel, only torch knows whether its output is channels-last.
    if forms != {(True, first.dtype, first.shape[:1], first.shape[2:])} or min(first.shape[1], first.stride(1)) <= 1:
        return None
    return _Concatenation.apply(*map(as_plain_tensor, tensors))


class _Concatenation(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *tensors: Tensor) -> Tensor:
        ctx.channels, first = [tensor.shape[1] for tensor in tensors], tensors[0]
        return torch.cat(tensors, 1, out=buffers.new_empty(first, (len(first), sum(ctx.channels), *first.shape[2:])))

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, ...]:
        starts = itertools.accumulate(ctx.channels, initial=0)
        return tuple(upstream.narrow(1, *part) for part in zip(starts, ctx.channels, strict=False))
