"""The op behind every Dice loss: backend selection, autograd, and the op's registration with torch.

A `DiceSpec` describes the loss. Each backend has three functions on (batch, channel, voxel) tensors, which reference.py
defines:

- `forward` adds up a few sums per sample and channel. From them it computes the loss, and `sum_grads`: the loss's
gradient with respect to those sums. If a gradient is needed, it copies its inputs as it reads them.
- `backward` computes the logits' gradient from those copies and `sum_grads`.
- `sums` is the first half of `forward`, for distributed.py.
"""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor

from fastcore._compat.tracing import is_batched_gradient, is_keeping_graph, is_recording
from fastcore._ops.buffers import empty_like, new_empty
from fastcore._ops.dice import reference
from fastcore._ops.dice.spec import Copies, DiceSpec, Weights
from fastcore._ops.select import implementation, select
from fastcore._ops.volume import FLOATS, flat, uncovered

_BYTES = torch.empty(0, dtype=torch.uint8, device="cpu")


def dice_loss(logits: Tensor, labels: Tensor, weights: Weights, spec: DiceSpec) -> tuple[Tensor, float]:
    """Compute the loss of (batch, channel, ...) tensors.

    Also return the largest value in a mask, so that the caller can warn of a 0/255 mask. That is 0 where finding it
    would need a GPU sync or a graph break.
    """
    logits, labels = flat(logits), flat(labels)
    if spec.batch and logits.shape[2] == 1 and logits.numel():
        # Each sample is one voxel, as in classification. The sums run over the batch anyway, so treat the samples as
        # the voxels of one long row.
        logits, labels = logits.transpose(0, 2), labels.transpose(0, 2)
    fallback_reason, compiling = why_no_kernel(logits, labels), torch.compiler.is_compiling()
    # Compiled code selects when it runs, inside the op, so that it follows later changes of backend.
    backend = "auto" if compiling else select("dice", logits.device, fallback_reason)
    if fallback_reason or logits.numel() == 0:
        return reference.definition(logits, labels, weights, spec), 0.0
    needs_gradient = logits.requires_grad and torch.is_grad_enabled()
    if is_recording():
        return (_copying_op if needs_gradient else _forward_op)(logits, labels, *weights, backend, *spec)[0], 0.0
    # Nothing is recording, so the dispatcher can be left out. It would double the cost of a small call.
    copies = allocate_copies(logits, labels, narrow=logits.is_cpu and backend != "cuda") if needs_gradient else None
    loss, sum_grads, max_label = _forward(logits, labels, weights, backend, spec, copies)
    if copies:
        loss = _DiceLossFunction.apply(logits, (loss, sum_grads, copies, weights, backend, spec))[0]
    return loss, max_label


def why_no_kernel(logits: Tensor, labels: Tensor) -> str | None:
    """What in the input only `reference` handles, or None."""
    if labels.requires_grad and torch.is_grad_enabled():
        return "labels that need a gradient"
    return uncovered(logits, FLOATS, labels)


def focal_map(logits: Tensor, labels: Tensor, weights: Weights, spec: DiceSpec) -> Tensor:
    """Each voxel's focal term. The result is full-sized anyway, so ordinary autograd computes it."""
    return reference.focal_map(flat(logits), flat(labels), weights, spec).unflatten(2, logits.shape[2:])


def _backend(name: str, device: torch.device) -> Any:
    return implementation("dice", select("dice", device) if name == "auto" else name)


def allocate_outputs(logits: Tensor, spec: DiceSpec) -> tuple[Tensor, Tensor]:
    """Empty tensors for the loss, and for `sum_grads`, which has shape (1 or batch, channel, 3)."""
    table = (1 if spec.batch else logits.shape[0], logits.shape[1])
    loss = logits.new_empty(() if spec.reduce else table, dtype=torch.float32)
    return loss, logits.new_empty((*table, 3), dtype=torch.float32)


def allocate_copies(logits: Tensor, labels: Tensor, narrow: bool) -> Copies:
    return Copies(empty_like(logits), new_empty(_BYTES if narrow else labels, labels.shape))


def _forward(
    logits: Tensor, labels: Tensor, weights: Weights, backend: str, spec: DiceSpec, copies: Copies | None
) -> tuple[Tensor, Tensor, float]:
    with torch.no_grad():
        loss, sum_grads = allocate_outputs(logits, spec)
        max_label = _backend(backend, logits.device).forward(logits, labels, weights, spec, loss, sum_grads, copies)
    return loss, sum_grads, max_label


def run_backward(
    logits: Tensor,
    labels: Tensor,
    pos_weight: Tensor | None,
    sum_grads: Tensor,
    grad_output: Tensor,
    backend: str,
    spec: DiceSpec,
    is_last_use: bool = False,
) -> Tensor:
    """The gradient. At the last use of a CPU copy of the logits it takes their place, which spares memory traffic."""
    in_place = is_last_use and logits.is_cpu
    gradient = logits.detach() if in_place else empty_like(logits)
    run = _backend(backend, logits.device).backward
    run(logits, labels, pos_weight, spec, sum_grads, grad_output.contiguous(), gradient)
    return gradient


def _gradient(ctx: Any, grad_output: Tensor | None, grad_copy: Tensor | None, eager: bool) -> Tensor | None:
    """The logits' gradient. With `eager` false, it goes through the registered op so that a trace records it.

    A second derivative reaches the logits through their copy, as `grad_copy`.
    """
    if grad_output is None:
        return grad_copy
    logits, labels, sum_grads, *weights = ctx.saved_tensors
    create_graph, arguments = torch.is_grad_enabled(), (logits, labels, weights[2], sum_grads, grad_output, ctx.backend)
    if create_graph or (eager and is_batched_gradient(grad_output)):
        # This raises if another backend is forced.
        select("dice", logits.device, "double backward" if create_graph else "batched gradients")
        with torch.enable_grad():
            logits = logits.view_as(logits)  # so that the inner pass stops short of this node
            loss = reference.definition(logits, labels, Weights(*weights), ctx.spec)
        gradient = torch.autograd.grad(loss, logits, grad_output, create_graph=create_graph)[0]
    elif eager and type(grad_output) is Tensor and not is_recording():
        gradient = run_backward(*arguments, ctx.spec, not is_keeping_graph())
    else:
        gradient = _backward_op(*arguments, *ctx.spec)
    return gradient if grad_copy is None else gradient + grad_copy


class _DiceLossFunction(torch.autograd.Function):
    """Adds a loss that a backend has already computed, and its copy of the logits, to the autograd graph."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, rest: tuple[Any, ...]) -> tuple[Tensor, Tensor]:
        loss, sum_grads, copies, weights, ctx.backend, ctx.spec = rest
        ctx.save_for_backward(copies.logits, copies.labels, sum_grads, *weights)
        ctx.set_materialize_grads(False)
        return loss, copies.logits

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor | None, grad_copy: Tensor | None) -> tuple[Tensor | None, None]:
        return _gradient(ctx, grad_output, grad_copy, not torch.compiler.is_compiling()), None


def _forward_impl(copying: bool, is_fake: bool, logits: Tensor, labels: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    logits, labels, spec = flat(logits), flat(labels), DiceSpec(*rest[4:])
    copies = allocate_copies(logits, labels, narrow=False) if copying else None
    if is_fake:
        outputs = allocate_outputs(logits, spec)
    else:
        outputs = _forward(logits, labels, Weights(*rest[:3]), rest[3], spec, copies)[:2]
    return (*outputs, copies.logits, copies.labels) if copies else outputs


def _backward_impl(logits: Tensor, labels: Tensor, pos_weight: Tensor | None, sum_grads: Tensor, *rest: Any) -> Tensor:
    return run_backward(logits, labels, pos_weight, sum_grads, rest[0], rest[1], DiceSpec(*rest[2:]))


def _setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    ctx.save_for_backward(*(output[2:] or map(flat, inputs[:2])), output[1], *inputs[2:5])
    ctx.mark_non_differentiable(*output[1::2])
    ctx.set_materialize_grads(False)
    ctx.shape, ctx.backend, ctx.spec = inputs[0].shape, inputs[5], DiceSpec(*inputs[6:])


def _op_backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
    gradient = _gradient(ctx, grads[0], grads[2] if grads[2:] else None, False)
    return None if gradient is None else gradient.view(ctx.shape), *[None] * (5 + len(ctx.spec))


# A program saved with torch.export names the op's arguments, so they keep the names that they were released with.
_ARGUMENT_NAMES = {"fp_weight": "over_weight", "fn_weight": "under_weight", "weighted_mean": "by_mass"}
_SPEC_SCHEMA = ", ".join(
    f"{'int?' if default is None else 'SymInt' if name.endswith('_count') else type(default).__name__} "
    + _ARGUMENT_NAMES.get(name, name)
    for name, default in DiceSpec._field_defaults.items()
)
_library = torch.library.Library("fastcore", "FRAGMENT")
for _name, _copying in (("_dice_forward", False), ("_dice_forward_copying", True)):
    _library.define(
        f"{_name}(Tensor logits, Tensor labels, Tensor? weight, Tensor? term_weight, Tensor? pos_weight, "
        f"str backend, {_SPEC_SCHEMA}) -> (Tensor, Tensor{', Tensor, Tensor' * _copying})"
    )
    for _key in ("CompositeExplicitAutograd", "Meta"):
        _library.impl(_name, functools.partial(_forward_impl, _copying, _key == "Meta"), _key)
    torch.library.register_autograd(f"fastcore::{_name}", _op_backward, setup_context=_setup_context, lib=_library)
_library.define(
    "_dice_backward(Tensor logits, Tensor labels, Tensor? pos_weight, Tensor slopes, Tensor upstream, "
    f"str backend, {_SPEC_SCHEMA}) -> Tensor"
)
_library.impl("_dice_backward", _backward_impl, "CompositeExplicitAutograd")
_library.impl("_dice_backward", lambda logits, *rest: torch.empty_like(logits), "Meta")
_forward_op = torch.ops.fastcore._dice_forward.default
_copying_op = torch.ops.fastcore._dice_forward_copying.default
_backward_op = torch.ops.fastcore._dice_backward.default
