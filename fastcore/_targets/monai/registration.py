"""MONAI's `Warp`, and with it `DVF2DDF`, and its losses for registration."""

from __future__ import annotations

import copy
import functools
import itertools
import math
from collections.abc import Callable
from typing import Any

import torch
from monai.data import MetaTensor
from monai.losses import BendingEnergyLoss, DiffusionLoss, LocalNormalizedCrossCorrelationLoss
from monai.networks.blocks import warp
from torch import Tensor

from fastcore._compat import releases
from fastcore._compat.warp import warp_modes
from fastcore._ops import grid_sample, registration
from fastcore._ops.select import cpu_implementation
from fastcore._targets.compare import compare, isolated, output_and_gradients
from fastcore._targets.monai.loss_inputs import plain_images
from fastcore._targets.monai.meta_tensors import with_metadata_of
from fastcore._targets.subclasses import check_unchanged
from fastcore._targets.target import Reporter, Target, Unsupported
from fastcore._tree import as_plain_tensor

_Stencil = list[tuple[dict[int, int], float]]  # each tap's offset by axis, and its factor


class _Forward(Target):
    """The `forward` of a module that takes only batches of images."""

    part, op = "losses", "registration"
    checks_in_float64 = False

    def __init__(self, kind: type) -> None:
        super().__init__(f"{kind.__module__}:{kind.__name__}.forward")
        self.kind = kind

    def fused(self, module: Any, *images: Tensor) -> Tensor:
        raise NotImplementedError

    def replace(self, module: Any, *given: Any) -> Tensor:
        plain = {id(each): plain_images(each) for each in given}  # an image that is given twice stays one tensor
        if not cpu_implementation(self.op):
            raise Unsupported("the cpp backend is not in use")
        check_unchanged(module, self.kind, "forward")
        return with_metadata_of(self.fused(module, *(plain[id(each)] for each in given)), *given)

    def run_checked(self, reporter: Reporter, module: Any, /, *args: Any, **kwargs: Any) -> Tensor:
        result = self.run(reporter, module, *args, **kwargs)

        def with_gradients(forward: Callable[..., Tensor], dtype: torch.dtype) -> list[Tensor]:
            def by_name(*twins: Tensor) -> Tensor:
                return forward(*twins[: len(args)], **dict(zip(kwargs, twins[len(args) :], strict=True)))

            return output_and_gradients(by_name, (*args, *kwargs.values()), dtype)

        with reporter.checking() as record, isolated():
            stock = functools.partial(self.original, copy.copy(module))  # `Warp` stores its grid
            found = reporter.timed("ours", with_gradients, functools.partial(self.run, reporter, module), torch.float32)
            expected = reporter.timed("stock", with_gradients, stock, torch.float32)
            record(compare(found, with_gradients(stock, torch.float64) if self.checks_in_float64 else expected))
        return result


class _Warp(_Forward):
    part, op = "models", "grid_sample"

    def run(self, reporter: Reporter, module: Any, /, image: Any, ddf: Any) -> Tensor:
        return self.replace(module, image, ddf)

    def fused(self, module: Any, *images: Tensor) -> Tensor:
        (image, ddf), (interpolation, padding) = images, warp_modes(module)
        if warp.USE_COMPILED or module.jitter or "get_reference_grid" in vars(module):
            raise Unsupported("it uses MONAI's compiled code, or a grid with jitter or of your own")
        if interpolation != "bilinear" or padding not in ("zeros", "border"):
            raise Unsupported("it is not linear, or it reflects at the border")
        if ddf.shape != (len(image), image.dim() - 2, *image.shape[2:]) or not grid_sample.fits_kernel(image.shape):
            raise Unsupported("the field's shape is not the image's, or an axis has one voxel")
        if (warped := grid_sample.grid_sample(image, ddf, grid_sample.Sampling(True, padding == "border"))) is None:
            raise Unsupported("its input is not finite")
        return warped


class _Correlation(_Forward):
    checks_in_float64 = True  # in float32, MONAI's variance of a flat window is only rounding

    def run(self, reporter: Reporter, loss: Any, /, pred: Any, target: Any) -> Tensor:
        result = self.replace(loss, pred, target)
        if isinstance(pred, MetaTensor) and isinstance(target, MetaTensor):  # MONAI's first factor is the target
            return with_metadata_of(as_plain_tensor(result), target)
        return result

    def fused(self, module: Any, *images: Tensor) -> Tensor:
        (pred, target), taps, volume = images, module.kernel, module.kernel_vol
        if pred.dim() - 2 != module.ndim or pred.shape != target.shape:
            raise Unsupported("its inputs' shapes are not those expected")
        if taps.requires_grad or volume.requires_grad or taps.dim() != 1 or not len(taps) % 2 or module.smooth_dr <= 0:
            raise Unsupported("its kernel is trained or has an even length, or smooth_dr is not positive")
        scale = -1 / _divisor(module, pred.numel())
        window = registration.Window(taps.to(pred), float(volume), module.smooth_nr, module.smooth_dr, scale)
        return registration.correlation(pred, target, window)


class _Roughness(_Forward):
    def run(self, reporter: Reporter, loss: Any, /, pred: Any) -> Tensor:
        return self.replace(loss, pred)

    def fused(self, module: Any, *images: Tensor) -> Tensor:
        (field,), bends = images, self.kind is BendingEnergyLoss
        sizes, margin = field.shape[2:], 2 if bends and not releases.BENDING_READS_NEIGHBOURS else 1
        if field.shape[1] != len(sizes) or min(sizes) <= 2 * margin:
            raise Unsupported("its input is not a displacement field, or is too thin")
        count = math.prod(field.shape[:2]) * math.prod(size - 2 * margin for size in sizes)
        stencils = _stencils(bends, sizes, margin, bool(module.normalize), _divisor(module, count))
        return registration.roughness(field, stencils)


def _divisor(loss: Any, count: int) -> int:
    if loss.reduction not in ("mean", "sum"):
        raise Unsupported("its reduction is neither the mean nor the sum")
    return count if loss.reduction == "mean" else 1


@functools.lru_cache(maxsize=64)
@torch.inference_mode(False)
def _stencils(bends: bool, sizes: torch.Size, margin: int, normalizes: bool, divisor: int) -> registration.Stencils:
    """The first derivative along each axis or, if `bends`, the second along each pair of axes."""
    axes, places = range(len(sizes)), (0, 1, 2) if len(sizes) == 3 else (0, None, 1)
    taps, weights = [], []
    for along in itertools.combinations_with_replacement(axes, 1 + bends):
        stencil = [*_derivative(along, margin), ({}, 0), ({}, 0)][:4]
        taps.append([[*(0 if axis is None else at.get(axis, 0) for axis in places), factor] for at, factor in stencil])
        scales = [math.prod(sizes[axis] for axis in along) / size if normalizes else 1 for size in sizes]
        weights.append([len(set(along)) * scale**2 / divisor for scale in scales])  # a mixed derivative counts twice
    tensors = (torch.tensor(each, dtype=torch.float32, device="cpu") for each in (taps, [*zip(*weights, strict=True)]))
    return registration.Stencils(next(tensors), next(tensors), margin)


def _derivative(along: tuple[int, ...], step: int) -> _Stencil:
    if len(along) == 1:
        return [({along[0]: side}, side / 2) for side in (1, -1)]
    first, second = along
    if first == second:
        return [({first: side * step}, (1 if side else -2) / step**2) for side in (1, 0, -1)]
    return [({first: one, second: other}, one * other / 4) for one in (1, -1) for other in (1, -1)]


WARP, CORRELATION = _Warp(warp.Warp), _Correlation(LocalNormalizedCrossCorrelationLoss)
BENDING, DIFFUSION = _Roughness(BendingEnergyLoss), _Roughness(DiffusionLoss)
