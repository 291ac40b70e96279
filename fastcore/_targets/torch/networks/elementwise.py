"""Takes the ops without a window that are slow in torch: ELU, dropout's draws, and a roll along several axes."""

from __future__ import annotations

import functools
import itertools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fastcore._ops import bernoulli, buffers
from fastcore._ops.memory import is_unreadable, kernel_gradient
from fastcore._ops.norm.spec import ELU, NormSpec, Parameters
from fastcore._ops.select import cpu_implementation
from fastcore._targets.torch.networks.check import checked
from fastcore._targets.torch.networks.state import current, takes
from fastcore._tree import as_plain_tensor

MIN_ELU_ELEMENTS = 1 << 15
MIN_MASK_ELEMENTS = 1 << 14
MIN_ROLL_ELEMENTS = 1 << 17


def _elu(in_place: bool, input: Tensor, alpha: Any = 1, *scales: Any) -> Tensor | None:
    is_usual = (
        input.is_cpu and input.dtype == torch.float32 and not scales and type(alpha) in (int, float) and alpha > 0
    )
    if not (is_usual and input.numel() >= MIN_ELU_ELEMENTS and input.is_contiguous() and cpu_implementation("norm")):
        return None
    if is_unreadable(input) or (in_place and not _may_write_to(input)):
        return None
    current.call.note("ELU", True, "ELU op")
    run = functools.partial(_Elu.apply, input if in_place else as_plain_tensor(input), alpha, in_place)
    if not current.call.checker:
        return run()
    return checked(current.call, run, lambda twin: F.elu(twin, alpha), (input,), torch.float64, 1.0)


def _may_write_to(tensor: Tensor) -> bool:
    """torch checks that before it writes, and explains what is wrong."""
    is_guarded = tensor.is_leaf if tensor.requires_grad else tensor.is_inference() != torch.is_inference_mode_enabled()
    return not is_guarded and type(tensor) is Tensor


takes("elu")(functools.partial(_elu, False))
takes("elu_")(functools.partial(_elu, True))


class _Elu(torch.autograd.Function):
    """The norm's loop, with a mean of zero and a variance of one. It saves what torch's node does."""

    @staticmethod
    def forward(ctx: Any, input: Tensor, alpha: float, in_place: bool) -> Tensor:
        kernels: Any = cpu_implementation("norm")
        output = input if in_place else buffers.new_empty(input, input.shape)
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


@takes("bernoulli_.float")
def _bernoulli(mask: Tensor, probability: float = 0.5) -> Tensor | None:
    """The mask is torch's bit for bit, so there is nothing to check."""
    is_usual = mask.is_cpu and mask.dtype == torch.float32 and not mask.requires_grad and 0 <= probability <= 1
    if not (is_usual and mask.numel() >= MIN_MASK_ELEMENTS and _may_write_to(mask)) or is_unreadable(mask):
        return None
    in_memory_order = mask.permute(sorted(range(mask.dim()), key=mask.stride, reverse=True))  # in which torch draws
    if not (in_memory_order.is_contiguous() and cpu_implementation("bernoulli") and bernoulli.draws_as_torch_does()):
        return None
    current.call.note("dropout", True, "Bernoulli op")
    bernoulli.draw_bernoulli(in_memory_order, probability, torch.default_generator)
    torch.autograd.graph.increment_version(mask)
    return mask


@takes("roll")
def _roll(input: Tensor, shifts: list[int], dims: Any = ()) -> Tensor | None:
    """As Swin shifts its windows. It copies once and not for each axis, by torch's ops, so it needs no check."""
    is_usual = 2 <= len(shifts) == len(dims) == len(set(dims) & set(range(input.dim()))) <= 3
    if not (is_usual and input.is_cpu and input.is_floating_point() and input.numel() >= MIN_ROLL_ELEMENTS):
        return None
    # With an axis of one element, only torch knows whether its output is channels-last.
    return (
        _Roll.apply(as_plain_tensor(input), shifts, dims)
        if input.is_contiguous() and 1 not in input.shape[1:]
        else None
    )


class _Roll(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, input: Tensor, shifts: list[int], dims: list[int]) -> Tensor:
        ctx.inverse = [-shift for shift in shifts], dims
        return _rolled(input, shifts, dims)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None, None]:
        plain = kernel_gradient(upstream)
        return upstream.roll(*ctx.inverse) if plain is None else _rolled(plain, *ctx.inverse), None, None


def _rolled(input: Tensor, shifts: list[int], dims: list[int]) -> Tensor:
    output = buffers.new_empty(input, input.shape)
    blocks = [(input, output)]
    for shift, dim in zip(shifts, dims, strict=True):
        wrapped = shift % input.shape[dim]
        lengths = [input.shape[dim] - wrapped, wrapped]
        halves = (zip(old.split(lengths, dim), new.split(lengths[::-1], dim)[::-1], strict=True) for old, new in blocks)
        blocks = list(itertools.chain.from_iterable(halves))
    for old, new in blocks:
        new.copy_(old)
    return output
