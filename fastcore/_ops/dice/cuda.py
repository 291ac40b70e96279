"""The Dice op in kernels/_dice.py: two launches forward, one backward, and no sync.

Bad class indices and weights stop the program as they do in torch's own kernels, by an assertion on the device.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from fastcore._compat.loss_modules import assert_without_sync
from fastcore._ops.dice import reference
from fastcore._ops.dice.spec import BAD_VALUES, BINARY, CATEGORICAL, FOCAL, SOFTMAX, SQUARED, Copies, DiceSpec, Weights
from fastcore._ops.launch import launch
from fastcore._ops.memory import in_memory
from fastcore._ops.tiling import Tiling
from fastcore.kernels import _dice as kernels


def sums(
    logits: Tensor, labels: Tensor, pos_weight: Tensor | None, spec: DiceSpec, copies: Copies | None = None
) -> tuple[Tensor, float]:
    totals = _accumulate(logits, labels, pos_weight, spec, copies).sum((2, 3), dtype=torch.float64)
    if spec.indices:
        assert_without_sync(totals[3].sum() >= 0, BAD_VALUES)  # it is NaN for an index that is out of range
    elif not spec.weighted_mean:
        totals[3].zero_()  # the kernel left it unwritten
    return totals.T.contiguous(), 0.0


def _accumulate(
    logits: Tensor, labels: Tensor, pos_weight: Tensor | None, spec: DiceSpec, copies: Copies | None
) -> Tensor:
    batch, channels, voxels = logits.shape
    logits, labels = in_memory(logits), in_memory(labels)
    outputs = (copies.logits, copies.labels) if copies else ()
    tiling = Tiling(channels, spec.needs_all_channels, logits, labels, *outputs)
    parts = logits.new_empty((4, channels, batch, tiling.splits), dtype=torch.float32)
    would_spill = tiling.max_registers > 128 and (spec.term == FOCAL or bool(copies and not spec.indices))
    launch(
        kernels.dice_sums_kernel,
        tiling.rows * tiling.splits,
        *_inputs(tiling, logits, labels, pos_weight, spec),
        *((*tiling.with_strides(copies.logits), *tiling.with_strides(copies.labels)) if copies else (None,) * 4),
        *(parts, batch, channels, voxels, tiling.splits, tiling.blocks_per_program),
        WEIGHTED_MEAN=spec.weighted_mean,
        maxnreg=255 if would_spill else tiling.max_registers,
        **_options(tiling, spec),
    )
    return parts


def forward(
    logits: Tensor,
    labels: Tensor,
    weights: Weights,
    spec: DiceSpec,
    loss: Tensor,
    sum_grads: Tensor,
    copies: Copies | None = None,
) -> float:
    parts, rows = _accumulate(logits, labels, weights.positive, spec, copies), sum_grads.shape[0]
    _, channels, batch, splits = parts.shape
    is_valid = loss.new_empty(()) if spec.indices or weights.dice is not None else None
    launch(
        kernels.dice_finalize_kernel,
        1,
        *(parts, *_with_stride(weights.dice), spec.first_channel),
        *(*_with_stride(weights.term), spec.first_term_channel),
        *(loss, sum_grads, is_valid, rows, channels, batch // rows * splits),
        *(spec.smooth_nr, spec.smooth_dr, spec.smooth_dr - spec.smooth_nr, *spec.scales),
        INDICES=spec.indices,
        WEIGHTED_MEAN=spec.weighted_mean,
        REDUCE=spec.reduce,
        CELLS=16,  # one for each warp
        num_warps=16,
        maxnreg=128,
    )
    if is_valid is not None:
        assert_without_sync(is_valid, BAD_VALUES)
    return 0.0


def backward(
    logits: Tensor,
    labels: Tensor,
    pos_weight: Tensor | None,
    spec: DiceSpec,
    sum_grads: Tensor,
    grad_output: Tensor,
    gradient: Tensor,
) -> None:
    _, channels, voxels = logits.shape
    logits, labels, grad_output = in_memory(logits), in_memory(labels), in_memory(grad_output)
    tiling = Tiling(channels, spec.needs_all_channels, logits, labels, gradient)
    launch(
        kernels.dice_backward_kernel,
        tiling.rows * tiling.blocks,
        *_inputs(tiling, logits, labels, pos_weight, spec),
        *tiling.with_strides(gradient),
        *(sum_grads, 0 if spec.batch else channels, grad_output, int(not spec.reduce)),
        *(channels, voxels, tiling.blocks),
        **_options(tiling, spec),
    )


def _with_stride(weights: Tensor | None) -> tuple[Tensor | None, int]:
    return weights, int(weights is not None and weights.numel() > 1)


def _inputs(
    tiling: Tiling, logits: Tensor, labels: Tensor, pos_weight: Tensor | None, spec: DiceSpec
) -> tuple[Any, ...]:
    coefficients = (  # in the order that kernels/_dice_math.py gives
        *(spec.fp_weight, spec.fn_weight, 1 - spec.smoothing, spec.smoothing / logits.shape[1]),
        *(spec.gamma, spec.alpha_negative, spec.alpha_positive),
    )
    tensors = (*tiling.with_strides(logits), *tiling.with_strides(labels), *_with_stride(pos_weight))
    return *tensors, spec.first_term_channel, spec.ignore_index, coefficients


def _options(tiling: Tiling, spec: DiceSpec) -> dict[str, Any]:
    return {
        "ACTIVATION": spec.activation,
        "FORM": spec.form,
        "TERM": spec.term,
        "INDICES": spec.indices,
    } | tiling.options


def self_check(device: torch.device) -> None:
    ramp = torch.arange(3 * 1027, dtype=torch.float32, device=device).view(1, 3, -1)
    logits, shared = 4 * ramp.sin(), DiceSpec(smooth_nr=0.01, smooth_dr=0.01, term_scale=1e-3)
    for labels, spec in (
        ((ramp % 3 == 0).float(), shared._replace(form=SQUARED, term=BINARY)),
        (ramp[:, :1] % 3, shared._replace(activation=SOFTMAX, indices=True, term=CATEGORICAL)),
    ):
        results = []
        for run_forward, run_backward in ((forward, backward), (reference.forward, reference.backward)):
            loss, sum_grads, gradient = ramp.new_empty(()), ramp.new_empty((1, 3, 3)), torch.empty_like(ramp)
            copies = Copies(torch.empty_like(logits), torch.empty_like(labels))
            run_forward(logits, labels, Weights(), spec, loss, sum_grads, copies)
            run_backward(copies.logits, copies.labels, None, spec, sum_grads, torch.ones_like(loss), gradient)
            results.append((loss, gradient))
        torch.testing.assert_close(*results, rtol=1e-4, atol=1e-9)
