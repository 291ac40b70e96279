"""The op behind every Dice loss: backend selection, autograd, and the op's registration with torch.

A `DiceSpec` describes the loss. Each backend has three functions on (batch, channel, voxel) tensors, which reference.py
defines:

- `forward` adds up a few sums per sample and channel. From them it computes the loss, and `sum_grads`: the loss's
gradient with respect to those sums.
- `backward` computes the logits' gradient from the inputs and `sum_grads`.
- `sums` is the first half of `forward`, for distributed.py.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from fastcore._compat.tracing import is_batched_gradient, is_recording
from fastcore._ops.buffers import empty_like
from fastcore._ops.dice import reference
from fastcore._ops.dice.spec import DiceSpec, Weights
from fastcore._ops.select import implementation, select
from fastcore._ops.volume import FLOATS, flat, uncovered


def dice_loss(logits: Tensor, labels: Tensor, weights: Weights, spec: DiceSpec) -> tuple[Tensor, float]:
    """Compute the loss of (batch, channel, ...) tensors.

    Also return the largest value in a mask, so that the caller can warn of a 0/255 mask. That is 0 where finding it
    would need a GPU sync or a graph break.
    """
    if spec.batch and 0 < logits.numel() == logits.shape[0] * logits.shape[1]:
        # Each sample is one voxel, as in classification. The sums run over the batch anyway, so treat the samples as
        # the voxels of one long row.
        logits, labels = flat(logits).transpose(0, 2), flat(labels).transpose(0, 2)
    fallback_reason = uncovered(logits, FLOATS, labels)
    if labels.requires_grad and torch.is_grad_enabled():
        fallback_reason = "labels that need a gradient"
    compiling = torch.compiler.is_compiling()
    # Compiled code selects when it runs, inside the op, so that it follows later changes of backend.
    backend = "auto" if compiling else select("dice", logits.device, fallback_reason)
    if fallback_reason or logits.numel() == 0:
        return _definition(logits, labels, weights, spec), 0.0
    if is_recording():
        return _forward_op(logits, labels, *weights, backend, *spec)[0], 0.0
    # Nothing is recording, so the dispatcher can be left out. It would double the cost of a small call.
    loss, sum_grads, max_label = _forward(logits, labels, weights, backend, spec)
    if logits.requires_grad and torch.is_grad_enabled():
        labels = labels.clone() if labels.is_inference() else labels  # autograd cannot save an inference tensor
        loss = _DiceLossFunction.apply(logits, (loss, sum_grads, labels, weights, backend, spec))
    return loss, max_label


def focal_map(logits: Tensor, labels: Tensor, weights: Weights, spec: DiceSpec) -> Tensor:
    """Each voxel's focal term. The result is full-sized anyway, so ordinary autograd computes it."""
    return reference.focal_map(flat(logits), flat(labels), weights, spec).unflatten(2, logits.shape[2:])


def _definition(logits: Tensor, labels: Tensor, weights: Weights, spec: DiceSpec) -> Tensor:
    return reference.definition(flat(logits), flat(labels), weights, spec)


def _backend(name: str, device: torch.device) -> Any:
    return implementation("dice", select("dice", device) if name == "auto" else name)


def allocate_outputs(logits: Tensor, spec: DiceSpec) -> tuple[Tensor, Tensor]:
    """Empty tensors for the loss, and for `sum_grads`, which has shape (1 or batch, channel, 3)."""
    table = (1 if spec.batch else logits.shape[0], logits.shape[1])
    loss = logits.new_empty(() if spec.reduce else table, dtype=torch.float32)
    return loss, logits.new_empty((*table, 3), dtype=torch.float32)


def _forward(
    logits: Tensor, labels: Tensor, weights: Weights, backend: str, spec: DiceSpec
) -> tuple[Tensor, Tensor, float]:
    with torch.no_grad():
        loss, sum_grads = allocate_outputs(logits, spec)
        max_label = _backend(backend, logits.device).forward(flat(logits), flat(labels), weights, spec, loss, sum_grads)
    return loss, sum_grads, max_label


def run_backward(
    logits: Tensor,
    labels: Tensor,
    pos_weight: Tensor | None,
    sum_grads: Tensor,
    grad_output: Tensor,
    backend: str,
    spec: DiceSpec,
) -> Tensor:
    rows = flat(logits)
    gradient = empty_like(rows)
    run = _backend(backend, logits.device).backward
    run(rows, flat(labels), pos_weight, spec, sum_grads, grad_output.contiguous(), gradient)
    return gradient.view(logits.shape)


def _gradient(ctx: Any, grad_output: Tensor, eager: bool) -> Tensor:
    """The logits' gradient. With `eager` false, it goes through the registered op so that a trace records it."""
    logits, labels, sum_grads, *weights = ctx.saved_tensors
    create_graph = torch.is_grad_enabled()
    if create_graph or (eager and is_batched_gradient(grad_output)):
        # This raises if another backend is forced.
        select("dice", logits.device, "double backward" if create_graph else "batched gradients")
        with torch.enable_grad():
            loss = _definition(logits, labels, Weights(*weights), ctx.spec)
        return torch.autograd.grad(loss, logits, grad_output, create_graph=create_graph)[0]
    arguments = (logits, labels, weights[2], sum_grads, grad_output, ctx.backend)
    if eager and type(grad_output) is Tensor and not is_recording():
        return run_backward(*arguments, ctx.spec)
    return _backward_op(*arguments, *ctx.spec)


class _DiceLossFunction(torch.autograd.Function):
    """Adds a loss that a backend has already computed to the autograd graph."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, rest: tuple[Any, ...]) -> Tensor:
        loss, sum_grads, labels, weights, ctx.backend, ctx.spec = rest
        ctx.save_for_backward(logits, labels, sum_grads, *weights)
        return loss

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, None]:
        return _gradient(ctx, grad_output, not torch.compiler.is_compiling()), None


def _forward_impl(logits: Tensor, labels: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    return _forward(logits, labels, Weights(*rest[:3]), rest[3], DiceSpec(*rest[4:]))[:2]


def _backward_impl(logits: Tensor, labels: Tensor, pos_weight: Tensor | None, sum_grads: Tensor, *rest: Any) -> Tensor:
    return run_backward(logits, labels, pos_weight, sum_grads, rest[0], rest[1], DiceSpec(*rest[2:]))


def _setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*inputs[:2], output[1], *inputs[2:5])
    ctx.mark_non_differentiable(output[1])
    ctx.backend, ctx.spec = inputs[5], DiceSpec(*inputs[6:])


def _op_backward(ctx: Any, grad_output: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    return _gradient(ctx, grad_output, False), *[None] * (5 + len(ctx.spec))


# A program saved with torch.export names the op's arguments, so they keep the names that they were released with.
_ARGUMENT_NAMES = {"fp_weight": "over_weight", "fn_weight": "under_weight", "weighted_mean": "by_mass"}
_SPEC_SCHEMA = ", ".join(
    f"{'int?' if default is None else 'SymInt' if name.endswith('_count') else type(default).__name__} "
    + _ARGUMENT_NAMES.get(name, name)
    for name, default in DiceSpec._field_defaults.items()
)
_library = torch.library.Library("fastcore", "FRAGMENT")
_library.define(
    "_dice_forward(Tensor logits, Tensor labels, Tensor? weight, Tensor? term_weight, Tensor? pos_weight, "
    f"str backend, {_SPEC_SCHEMA}) -> (Tensor, Tensor)"
)
_library.define(
    "_dice_backward(Tensor logits, Tensor labels, Tensor? pos_weight, Tensor slopes, Tensor upstream, "
    f"str backend, {_SPEC_SCHEMA}) -> Tensor"
)
_library.impl("_dice_forward", _forward_impl, "CompositeExplicitAutograd")
_library.impl("_dice_backward", _backward_impl, "CompositeExplicitAutograd")
_library.impl("_dice_forward", lambda logits, *rest: allocate_outputs(logits, DiceSpec(*rest[5:])), "Meta")
_library.impl("_dice_backward", lambda logits, *rest: torch.empty_like(flat(logits)).view(logits.shape), "Meta")
torch.library.register_autograd("fastcore::_dice_forward", _op_backward, setup_context=_setup_context, lib=_library)
_forward_op = torch.ops.fastcore._dice_forward.default
_backward_op = torch.ops.fastcore._dice_backward.default
