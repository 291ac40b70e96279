"""The op behind every loss of the Dice family: its schema and its autograd, over whichever backend is selected.

A backend has two functions on (batch, channel, voxel) tensors. `forward` gathers a few sums per sample and channel,
and turns them into the loss and its slopes with respect to those sums. `backward` writes the gradient from the
inputs and the slopes. reference.py defines both. A loss is a `DiceSpec`. For pooled.py, a
third function, `sums`, is the first half of `forward`.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from fastcore._ops.dice import reference
from fastcore._ops.dice.spec import DiceSpec, Weights
from fastcore._ops.select import implementation, select
from fastcore._ops.volume import FLOATS, flat, uncovered


def dice_loss(logits: Tensor, labels: Tensor, weights: Weights, spec: DiceSpec) -> tuple[Tensor, float]:
    """The loss of (batch, channel, ...) tensors, and the largest value of a mask where that is free to know, or 0."""
    if spec.batch and 0 < logits.numel() == logits.shape[0] * logits.shape[1]:
        # One voxel a sample, as in classification. The sums pool the samples anyway, so they make one long row.
        logits, labels = flat(logits).transpose(0, 2), flat(labels).transpose(0, 2)
    fallback_reason = uncovered(logits, FLOATS, labels)
    if labels.requires_grad and torch.is_grad_enabled():
        fallback_reason = "labels that need a gradient"
    compiling = torch.compiler.is_compiling()
    # Compiled code selects when it runs, inside the op, so that it follows later changes of backend.
    backend = "auto" if compiling else select("dice", logits.device, fallback_reason)
    if fallback_reason or logits.numel() == 0:
        return _definition(logits, labels, weights, spec), 0.0
    if compiling or torch._C._len_torch_dispatch_stack() or torch._C._is_tracing():
        return _forward_op(logits, labels, *weights, backend, *spec)[0], 0.0
    # Nothing is recording, so the dispatcher can be left out. It would double the cost of a small call.
    loss, slopes, largest = _forward(logits, labels, weights, backend, spec)
    if logits.requires_grad and torch.is_grad_enabled():
        labels = labels.clone() if labels.is_inference() else labels  # autograd would refuse to keep them
        loss = _Attach.apply(logits, (loss, slopes, labels, weights, backend, spec))
    return loss, largest


def focal_map(logits: Tensor, labels: Tensor, weights: Weights, spec: DiceSpec) -> Tensor:
    """Each voxel's focal term. The result is full-sized anyway, so ordinary autograd computes it."""
    return reference.focal_map(flat(logits), flat(labels), weights, spec).unflatten(2, logits.shape[2:])


def _definition(logits: Tensor, labels: Tensor, weights: Weights, spec: DiceSpec) -> Tensor:
    return reference.definition(flat(logits), flat(labels), weights, spec)


def _backend(name: str, device: torch.device) -> Any:
    return implementation("dice", select("dice", device) if name == "auto" else name)


def _outputs(logits: Tensor, spec: DiceSpec) -> tuple[Tensor, Tensor]:
    table = (1 if spec.batch else logits.shape[0], logits.shape[1])
    loss = logits.new_empty(() if spec.reduce else table, dtype=torch.float32)
    return loss, logits.new_empty((*table, 3), dtype=torch.float32)


def _forward(
    logits: Tensor, labels: Tensor, weights: Weights, backend: str, spec: DiceSpec
) -> tuple[Tensor, Tensor, float]:
    with torch.no_grad():
        loss, slopes = _outputs(logits, spec)
        largest = _backend(backend, logits.device).forward(flat(logits), flat(labels), weights, spec, loss, slopes)
    return loss, slopes, largest


def _backward(
    logits: Tensor,
    labels: Tensor,
    pos_weight: Tensor | None,
    slopes: Tensor,
    upstream: Tensor,
    backend: str,
    spec: DiceSpec,
) -> Tensor:
    rows = flat(logits)
    gradient = torch.empty_like(rows)
    run = _backend(backend, logits.device).backward
    run(rows, flat(labels), pos_weight, spec, slopes, upstream.contiguous(), gradient)
    return gradient.view(logits.shape)


def _gradient(ctx: Any, upstream: Tensor, direct: bool) -> Tensor:
    logits, labels, slopes, *weights = ctx.saved_tensors
    again = torch.is_grad_enabled()
    if again or (direct and torch._C._functorch.is_legacy_batchedtensor(upstream)):
        # This raises if another backend is forced.
        select("dice", logits.device, "double backward" if again else "batched gradients")
        with torch.enable_grad():
            loss = _definition(logits, labels, Weights(*weights), ctx.spec)
        return torch.autograd.grad(loss, logits, upstream, create_graph=again)[0]
    arguments = (logits, labels, weights[2], slopes, upstream, ctx.backend)
    if direct and type(upstream) is Tensor and not torch._C._len_torch_dispatch_stack():
        return _backward(*arguments, ctx.spec)
    return _backward_op(*arguments, *ctx.spec)


class _Attach(torch.autograd.Function):
    """Ties a loss that is already computed to its logits."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, rest: tuple[Any, ...]) -> Tensor:
        loss, slopes, labels, weights, ctx.backend, ctx.spec = rest
        ctx.save_for_backward(logits, labels, slopes, *weights)
        return loss

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None]:
        return _gradient(ctx, upstream, not torch.compiler.is_compiling()), None


def _forward_impl(logits: Tensor, labels: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    return _forward(logits, labels, Weights(*rest[:3]), rest[3], DiceSpec(*rest[4:]))[:2]


def _backward_impl(logits: Tensor, labels: Tensor, pos_weight: Tensor | None, slopes: Tensor, *rest: Any) -> Tensor:
    return _backward(logits, labels, pos_weight, slopes, rest[0], rest[1], DiceSpec(*rest[2:]))


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*inputs[:2], output[1], *inputs[2:5])
    ctx.mark_non_differentiable(output[1])
    ctx.backend, ctx.spec = inputs[5], DiceSpec(*inputs[6:])


def _op_gradients(ctx: Any, upstream: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    return _gradient(ctx, upstream, False), *[None] * (5 + len(ctx.spec))


_SPEC = ", ".join(
    f"{'int?' if default is None else 'SymInt' if name.endswith('_count') else type(default).__name__} {name}"
    for name, default in DiceSpec._field_defaults.items()
)
_library = torch.library.Library("fastcore", "FRAGMENT")
_library.define(
    "_dice_forward(Tensor logits, Tensor labels, Tensor? weight, Tensor? term_weight, Tensor? pos_weight, "
    f"str backend, {_SPEC}) -> (Tensor, Tensor)"
)
_library.define(
    "_dice_backward(Tensor logits, Tensor labels, Tensor? pos_weight, Tensor slopes, Tensor upstream, "
    f"str backend, {_SPEC}) -> Tensor"
)
_library.impl("_dice_forward", _forward_impl, "CompositeExplicitAutograd")
_library.impl("_dice_backward", _backward_impl, "CompositeExplicitAutograd")
_library.impl("_dice_forward", lambda logits, *rest: _outputs(logits, DiceSpec(*rest[5:])), "Meta")
_library.impl("_dice_backward", lambda logits, *rest: torch.empty_like(flat(logits)).view(logits.shape), "Meta")
torch.library.register_autograd("fastcore::_dice_forward", _op_gradients, setup_context=_save, lib=_library)
_forward_op = torch.ops.fastcore._dice_forward.default
_backward_op = torch.ops.fastcore._dice_backward.default
