"""The Dice op over the batches of all processes: each gathers its sums, one all-reduce adds them, and all finish.

Every process gets the whole batch's loss. Its gradient is scaled by their number, since DDP then takes the mean.
"""

from __future__ import annotations

import math
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd.function import once_differentiable

from fastcore._compat.tracing import is_plain_eager
from fastcore._ops.dice import _backward, reference
from fastcore._ops.dice.spec import DiceSpec, Weights
from fastcore._ops.select import implementation, select
from fastcore._ops.volume import FLOATS, flat, uncovered


def pooled_loss(logits: Tensor, labels: Tensor, weights: Weights, spec: DiceSpec, mean: bool) -> tuple[Tensor, float]:
    """Like `dice_loss`, for a spec with `batch`. With `mean`, the processes' `term_count`s add up too."""
    if torch.compiler.is_compiling():
        return torch.compiler.disable(pooled_loss)(logits, labels, weights, spec, mean)
    fallback_reason = uncovered(logits, FLOATS, labels) or (
        "labels that need a gradient" if labels.requires_grad else None
    )
    backend, largest = select("dice", logits.device, fallback_reason), 0.0
    if fallback_reason or logits.numel() == 0 or not is_plain_eager(logits):
        sums = reference.differentiable_sums(flat(logits), flat(labels), weights.positive, spec).double()
    else:
        with torch.no_grad():
            sums, largest = implementation("dice", backend).sums(flat(logits), flat(labels), weights.positive, spec)
        labels = labels.clone() if labels.is_inference() else labels  # autograd would refuse to keep them
        sums = _Attach.apply(logits, (sums, labels, weights.positive, backend, spec))
    # The count travels with the sums, so batches may differ in size, and nothing is read back from a GPU.
    overlap, miss, term, mass = sums.unbind(1)
    term = term if mean else term / (spec.term_count or math.inf)
    total = _AllReduce.apply(torch.stack([overlap, miss, term, mass, torch.full_like(mass, spec.term_count)]))
    overlap, miss, term, mass, count = total.unbind()
    sums = torch.stack([overlap, miss, term / count if mean else term, mass], 1)
    loss = reference.finish(sums[None], weights, spec._replace(term_count=1))[0]
    return loss if logits.dtype == torch.float64 else loss.float(), largest


class _AllReduce(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, sums: Tensor) -> Tensor:
        dist.all_reduce(total := sums.clone())
        return total

    @staticmethod
    @once_differentiable  # a second derivative would need the other processes' gradients
    def backward(ctx: Any, upstream: Tensor) -> Tensor:
        return upstream * dist.get_world_size()


class _Attach(torch.autograd.Function):
    """Ties sums that are already computed to their logits."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, rest: tuple[Any, ...]) -> Tensor:
        sums, labels, pos_weight, ctx.backend, ctx.spec = rest
        ctx.save_for_backward(logits, labels, pos_weight)
        return sums

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None]:
        logits, labels, pos_weight = ctx.saved_tensors
        slopes, spec = upstream[None, :, :3].float().contiguous(), ctx.spec._replace(reduce=True)
        return _backward(logits, labels, pos_weight, slopes, slopes.new_ones(()), ctx.backend, spec), None
