"""The Dice op over the batches of all processes, for `sync_batch=True`.

Each process adds up its own sums, one all-reduce totals them, and every process then computes the same loss. The
gradient is multiplied by the number of processes, because DDP divides by it.
"""

from __future__ import annotations

import math
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd.function import once_differentiable

from fastcore._compat.tracing import is_keeping_graph, is_plain_eager
from fastcore._ops.dice import allocate_copies, reference, run_backward, why_no_kernel
from fastcore._ops.dice.spec import DiceSpec, Weights
from fastcore._ops.select import implementation, select
from fastcore._ops.volume import flat


def sync_batch_loss(
    logits: Tensor, labels: Tensor, weights: Weights, spec: DiceSpec, mean: bool
) -> tuple[Tensor, float]:
    """Like `dice_loss`, for a spec with `batch`. If `mean`, the second term is divided by the total `term_count`."""
    if torch.compiler.is_compiling():
        return torch.compiler.disable(sync_batch_loss)(logits, labels, weights, spec, mean)
    sums, max_label = _own_sums(logits, labels, weights, spec)
    # The count is all-reduced with the sums, so batch sizes may differ and nothing is read back from the GPU.
    intersection, mismatch, term, label_sum = sums.unbind(1)
    term = term if mean else term / (spec.term_count or math.inf)
    total = _AllReduce.apply(
        torch.stack([intersection, mismatch, term, label_sum, torch.full_like(label_sum, spec.term_count)])
    )
    intersection, mismatch, term, label_sum, count = total.unbind()
    sums = torch.stack([intersection, mismatch, term / count if mean else term, label_sum], 1)
    loss = reference.finalize(sums[None], weights, spec._replace(term_count=1))[0]
    return loss if logits.dtype == torch.float64 else loss.float(), max_label


def sync_dice_loss(logits: Tensor, labels: Tensor, weights: Weights, spec: DiceSpec) -> tuple[Tensor, float]:
    """As `sync_batch_loss`, except that the second term stays this process's own, as in nnU-Net."""
    sums, max_label = _own_sums(logits, labels, weights, spec)
    sums = torch.cat([_AllReduce.apply(sums[:, :2].contiguous()), sums[:, 2:]], 1)
    return reference.finalize(sums[None], weights, spec)[0].float(), max_label


def _own_sums(logits: Tensor, labels: Tensor, weights: Weights, spec: DiceSpec) -> tuple[Tensor, float]:
    """This process's (channel, 4) sums in float64, in the autograd graph, and the largest value of a mask."""
    logits, labels = flat(logits), flat(labels)
    fallback_reason = why_no_kernel(logits, labels)
    backend, max_label = select("dice", logits.device, fallback_reason), 0.0
    if fallback_reason or logits.numel() == 0 or not is_plain_eager(logits):
        sums = reference.differentiable_sums(logits, labels, weights.positive, spec).double()
    else:
        copies = allocate_copies(logits, labels, narrow=logits.is_cpu and backend != "cuda")
        with torch.no_grad():
            sums, max_label = implementation("dice", backend).sums(logits, labels, weights.positive, spec, copies)
        sums = _DiceSumsFunction.apply(logits, (sums, copies, weights.positive, backend, spec))
    return sums, max_label


class _AllReduce(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, sums: Tensor) -> Tensor:
        dist.all_reduce(total := sums.clone())
        return total

    @staticmethod
    @once_differentiable  # a second derivative would need the other processes' gradients
    def backward(ctx: Any, grad_output: Tensor) -> Tensor:
        return grad_output * dist.get_world_size()


class _DiceSumsFunction(torch.autograd.Function):
    """Adds sums that a backend has already computed to the autograd graph."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, rest: tuple[Any, ...]) -> Tensor:
        sums, copies, pos_weight, ctx.backend, ctx.spec = rest
        ctx.save_for_backward(copies.logits, copies.labels, pos_weight)
        return sums

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, None]:
        sum_grads, spec = grad_output[None, :, :3].float().contiguous(), ctx.spec._replace(reduce=True)
        logits, labels, pos_weight = ctx.saved_tensors
        arguments = (logits, labels, pos_weight, sum_grads, sum_grads.new_ones(()), ctx.backend, spec)
        return run_backward(*arguments, is_last_use=not is_keeping_graph()), None
