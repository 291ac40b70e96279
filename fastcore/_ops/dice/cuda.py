"""The Dice op in kernels/_dice.py: two launches forward, one backward, and no sync."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from fastcore._ops.dice import reference
from fastcore._ops.dice.spec import BINARY, CATEGORICAL, SOFTMAX, SQUARED, DiceSpec, Weights
from fastcore._ops.launch import LAUNCH, on
from fastcore._ops.memory import in_memory
from fastcore._ops.tiling import Tiling
from fastcore.kernels import _dice as kernels


def sums(logits: Tensor, labels: Tensor, pos_weight: Tensor | None, spec: DiceSpec) -> tuple[Tensor, float]:
    gathered = _gather(logits, labels, pos_weight, spec).sum((2, 3), dtype=torch.float64)
    if not spec.by_mass:
        gathered[3].zero_()  # the kernel left it unwritten
    return gathered.T.contiguous(), 0.0


def _gather(logits: Tensor, labels: Tensor, pos_weight: Tensor | None, spec: DiceSpec) -> Tensor:
    batch, channels, voxels = logits.shape
    logits, labels = in_memory(logits), in_memory(labels)
    tiling = Tiling(channels, spec.coupled, logits, labels)
    parts = logits.new_empty((4, channels, batch, tiling.splits), dtype=torch.float32)
    with on(logits.device):
        kernels.gather_sums[(tiling.rows * tiling.splits,)](
            *_inputs(tiling, logits, labels, pos_weight, spec),
            *(parts, batch, channels, voxels, tiling.splits, tiling.each),
            MASS=spec.by_mass,
            maxnreg=128,  # left to itself, ptxas spills to raise the occupancy
            **_options(tiling, spec),
        )
    return parts


def forward(logits: Tensor, labels: Tensor, weights: Weights, spec: DiceSpec, loss: Tensor, slopes: Tensor) -> float:
    parts, rows = _gather(logits, labels, weights.positive, spec), len(slopes)
    _, channels, batch, splits = parts.shape
    with on(logits.device):
        kernels.finish[(1,)](
            *(parts, *_stepped(weights.dice), spec.first_channel, *_stepped(weights.term), spec.first_term_channel),
            *(loss, slopes, rows, channels, batch // rows * splits),
            *(spec.smooth_nr, spec.smooth_dr, spec.smooth_dr - spec.smooth_nr, *spec.factors),
            MASS=spec.by_mass,
            REDUCE=spec.reduce,
            CELLS=16,  # one for each warp
            num_warps=16,
            maxnreg=128,
            **LAUNCH,
        )
    return 0.0


def backward(
    logits: Tensor,
    labels: Tensor,
    pos_weight: Tensor | None,
    spec: DiceSpec,
    slopes: Tensor,
    upstream: Tensor,
    gradient: Tensor,
) -> None:
    _, channels, voxels = logits.shape
    logits, labels, upstream = in_memory(logits), in_memory(labels), in_memory(upstream)
    tiling = Tiling(channels, spec.coupled, logits, labels, gradient)
    with on(logits.device):
        kernels.write_gradient[(tiling.rows * tiling.blocks,)](
            *_inputs(tiling, logits, labels, pos_weight, spec),
            *(*tiling.of(gradient), slopes, 0 if spec.batch else channels, upstream, int(not spec.reduce)),
            *(channels, voxels, tiling.blocks),
            **_options(tiling, spec),
        )


def _stepped(weights: Tensor | None) -> tuple[Tensor | None, int]:
    return weights, int(weights is not None and weights.numel() > 1)


def _inputs(
    tiling: Tiling, logits: Tensor, labels: Tensor, pos_weight: Tensor | None, spec: DiceSpec
) -> tuple[Any, ...]:
    numbers = (
        *(spec.over_weight, spec.under_weight, 1 - spec.smoothing, spec.smoothing / logits.shape[1]),
        *(spec.gamma, spec.alpha_negative, spec.alpha_positive),
    )
    tensors = (*tiling.of(logits), *tiling.of(labels), *_stepped(pos_weight))
    return *tensors, spec.first_term_channel, spec.ignore_index, numbers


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
            loss, slopes, gradient = ramp.new_empty(()), ramp.new_empty((1, 3, 3)), torch.empty_like(ramp)
            run_forward(logits, labels, Weights(), spec, loss, slopes)
            run_backward(logits, labels, None, spec, slopes, torch.ones_like(loss), gradient)
            results.append((loss, gradient))
        torch.testing.assert_close(*results, rtol=1e-4, atol=1e-9)
