"""Registration's losses of a batch of 2D or 3D images: local cross-correlation, and the roughness of a field.

Each is one number, so the cpp backend finds its gradient in the same pass, and the backward pass only scales that.
"""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastcore._ops.buffers import new_empty
from fastcore._ops.memory import dense, recomputed_gradients
from fastcore._ops.select import extension, implementation, select, threads


class Window(NamedTuple):
    taps: Tensor  # along each axis, of an odd length. The images are padded with zeros
    volume: float  # the sum of its weights
    smooth_nr: float
    smooth_dr: float  # the least variance
    scale: float  # on the sum of all the windows' scores


class Stencils(NamedTuple):
    taps: Tensor  # (stencil, 4, 4): a tap's plane, row and column, then its factor. A 2D image has one row in a plane
    weights: Tensor  # (channel, stencil), on the sum of a stencil's squares
    margin: int  # voxels at each end of each axis, on which no stencil is centred


def correlation(moving: Tensor, fixed: Tensor, window: Window) -> Tensor:
    """The squared correlation in the window around each voxel, added up. For plain float32 tensors in eager mode."""
    return implementation("registration", select("registration", moving.device)).correlation(moving, fixed, window)


def roughness(field: Tensor, stencils: Stencils) -> Tensor:
    """The weighted sum of the squares of some finite differences. For a plain float32 tensor in eager mode."""
    return implementation("registration", select("registration", field.device)).roughness(field, stencils)


def reference_correlation(moving: Tensor, fixed: Tensor, window: Window) -> Tensor:
    sums, taps = torch.stack([moving, fixed, moving * moving, fixed * fixed, moving * fixed]), window.taps.tolist()
    for _ in range(moving.dim() - 2):
        padded = torch.nn.functional.pad(sums, [len(taps) // 2] * 2)
        terms = (tap * padded.narrow(-1, i, sums.shape[-1]) for i, tap in enumerate(taps))
        sums = functools.reduce(torch.add, terms).movedim(-1, 3)
    variances = (sums[2:4] - sums[:2] / window.volume * sums[:2]).clamp(min=window.smooth_dr)
    cross = sums[4] - sums[0] / window.volume * sums[1]
    return window.scale * ((cross * cross + window.smooth_nr) / (variances[0] * variances[1])).sum()


def reference_roughness(field: Tensor, stencils: Stencils) -> Tensor:
    margins = stencils.margin, stencils.margin * (field.dim() == 5), stencils.margin
    volume, total = field if field.dim() == 5 else field.unsqueeze(3), field.new_zeros(())

    def shifted(offsets: list[float]) -> Tensor:
        view = volume
        for axis, (offset, margin) in enumerate(zip(offsets, margins, strict=True), 2):
            view = view.narrow(axis, margin + int(offset), view.shape[axis] - 2 * margin)
        return view

    for taps, weights in zip(stencils.taps.tolist(), stencils.weights.to(field).T, strict=True):
        difference = torch.stack([factor * shifted(offsets) for *offsets, factor in taps if factor]).sum(0)
        total = total + (weights * difference.square().sum((0, 2, 3, 4))).sum()
    return total


def cpu_correlation(moving: Tensor, fixed: Tensor, window: Window) -> Tensor:
    return _Correlation.apply(moving, fixed, window, torch.is_grad_enabled())


def cpu_roughness(field: Tensor, stencils: Stencils) -> Tensor:
    return _Roughness.apply(field, stencils, torch.is_grad_enabled() and field.requires_grad)[0]


class _Correlation(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, moving: Tensor, fixed: Tensor, window: Window, is_grad_enabled: bool) -> Tensor:
        needed = [is_grad_enabled and each for each in ctx.needs_input_grad[:2]]
        gradients = [new_empty(moving, moving.shape) if each else None for each in needed]
        memory, images = new_empty(moving, (6, *moving.shape)) if any(needed) else None, (dense(moving), dense(fixed))
        ctx.window = window = window._replace(taps=window.taps.clone(memory_format=torch.contiguous_format))
        for index in [index for index in (0, 1) if needed[index]] or [0]:  # the score is symmetric in the images
            pair = images[index], images[1 - index]
            total = extension().local_correlation(*pair, *window, memory, gradients[index], threads())
        ctx.save_for_backward(moving, fixed, *gradients)
        return torch.tensor(total, dtype=torch.float32, device="cpu")

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        *images, of_moving, of_fixed = ctx.saved_tensors
        if torch.is_grad_enabled():
            definition = functools.partial(reference_correlation, window=ctx.window)
            found = recomputed_gradients(definition, images, ctx.needs_input_grad[:2], upstream)
        else:
            found = [None if gradient is None else gradient * upstream for gradient in (of_moving, of_fixed)]
        return *found, None, None


class _Roughness(torch.autograd.Function):
    """Its second output, the gradient, is a symmetric linear map of the field. So no derivative needs the field."""

    @staticmethod
    def forward(ctx: Any, field: Tensor, stencils: Stencils, needs_gradient: bool) -> tuple[Tensor, Tensor | None]:
        gradient, ctx.stencils = new_empty(field, field.shape) if needs_gradient else None, stencils
        total = extension().roughness(dense(field), *stencils, gradient, threads())
        ctx.save_for_backward(gradient)
        ctx.set_materialize_grads(False)
        return torch.tensor(total, dtype=torch.float32, device="cpu"), gradient

    @staticmethod
    def backward(ctx: Any, of_total: Tensor | None, of_gradient: Tensor | None) -> tuple[Tensor | None, ...]:
        (gradient,) = ctx.saved_tensors
        found = None if of_total is None else gradient * of_total
        if of_gradient is not None:
            with torch.enable_grad():
                probe = torch.zeros_like(gradient, requires_grad=True)
                linear = torch.autograd.grad(reference_roughness(probe, ctx.stencils), probe, create_graph=True)
            second = torch.autograd.grad(linear, probe, of_gradient, create_graph=torch.is_grad_enabled())[0]
            found = second if found is None else found + second
        return found, None, None
