"""The norm in plain PyTorch. It computes in float64, and autograd supplies its gradients."""

from __future__ import annotations

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from fastcore._ops.norm.spec import (
    ELU,
    GELU,
    GELU_BY_TANH,
    HARDSWISH,
    LEAKY,
    RELU,
    RELU6,
    SILU,
    FoldedNorm,
    NormSpec,
    Parameters,
    Running,
)

_WITHOUT_OPTIONS = {RELU: F.relu, SILU: F.silu, RELU6: F.relu6, HARDSWISH: F.hardswish}


def measure(input: Tensor, spec: NormSpec, running: Running) -> Tensor:
    """The statistics that `empty_statistics` describes. Unless they are fixed, it updates the running ones."""
    if spec.fixed:
        assert running.mean is not None
        assert running.var is not None
        variance, mean = running.var.double()[None], running.mean.double()[None]
    else:
        variance, mean = _moments(input, spec)
        count = input.numel() // mean.numel()
        update_running(running, mean, variance * count / (count - 1))
    return torch.stack([mean, mean - mean.float(), (variance + spec.eps).rsqrt()], -1).float()


def update_running(running: Running, mean: Tensor, unbiased_variance: Tensor) -> None:
    """Move the running statistics towards these, which have shape (1 or batch, channel)."""
    if running.mean is not None and running.var is not None:
        # Through `.data`, since torch's own update does not count as a change to a tensor that autograd has saved.
        running.mean.data.lerp_(mean.mean(0).float(), running.momentum)
        running.var.data.lerp_(unbiased_variance.mean(0).float(), running.momentum)


def normalize(input: Tensor, statistics: Tensor, spec: NormSpec, parameters: Parameters) -> Tensor:
    return _activated(input, *_mean_and_inverse_std(statistics), spec, parameters)


def _mean_and_inverse_std(statistics: Tensor) -> tuple[Tensor, Tensor]:
    centre, remainder, inverse_std = statistics.double().unbind(-1)
    return centre + remainder, inverse_std


def backward(
    input: Tensor,
    statistics: Tensor,
    spec: NormSpec,
    parameters: Parameters,
    grad_output: Tensor,
    needed: Sequence[bool],
) -> list[Tensor | None]:
    """The `needed` gradients of the input, weight, bias and slope. In grad mode they can be differentiated again."""
    create_graph = torch.is_grad_enabled()
    with torch.enable_grad():
        # New nodes, so that the gradient of a parameter leaves out its earlier uses, on which the input may depend.
        sources = [tensor if tensor is None else tensor.view_as(tensor) for tensor in (input, *parameters)]
        output = _definition(sources, statistics, spec)
    wanted = [source for source, is_needed in zip(sources, needed, strict=True) if is_needed and source is not None]
    gradients = iter(torch.autograd.grad(output, wanted, grad_output, create_graph=create_graph))
    return [next(gradients) if is_needed else None for is_needed in needed]


def _definition(sources: Sequence[Tensor | None], statistics: Tensor, spec: NormSpec) -> Tensor:
    input, parameters = sources[0], Parameters(*sources[1:])
    assert input is not None
    if spec.fixed:
        return _activated(input, *_mean_and_inverse_std(statistics), spec, parameters)
    wide = input.double()  # once, so that the gradient's terms are added before they are rounded
    variance, mean = _moments(wide, spec)
    return _activated(
        wide, mean, (variance + spec.eps).rsqrt(), spec._replace(dtype=spec.dtype or input.dtype), parameters
    )


def _grouped(input: Tensor, spec: NormSpec) -> Tensor:
    return input.double().reshape(input.shape[0], spec.groups, -1)


def _moments(input: Tensor, spec: NormSpec) -> tuple[Tensor, Tensor]:
    variance, mean = torch.var_mean(_grouped(input, spec), (0, 2) if spec.over_batch else 2, correction=0, keepdim=True)
    return variance[..., 0], mean[..., 0]


def _activated(input: Tensor, mean: Tensor, inverse_std: Tensor, spec: NormSpec, parameters: Parameters) -> Tensor:
    weight, bias, slope = parameters
    z = ((_grouped(input, spec) - mean[..., None]) * inverse_std[..., None]).reshape(*input.shape[:2], -1)
    z = z if weight is None else z * weight[:, None]
    z = z if bias is None else z + bias[:, None]
    return torch.empty_like(input, dtype=spec.dtype).copy_(activate(z, spec, slope).view(input.shape))


def apply_folded(input: Tensor, norm: FoldedNorm) -> Tensor:
    (weight, bias, slope), (mean, var, _) = norm.parameters, norm.running
    return activate(F.batch_norm(input, mean, var, weight, bias, eps=norm.eps), norm, slope)


def activate(z: Tensor, spec: NormSpec | FoldedNorm, slope: Tensor | None) -> Tensor:
    if spec.activation == LEAKY:
        return torch.where(
            z > 0, z, z * (spec.negative_slope if slope is None else slope.view(-1, *[1] * (z.dim() - 2)))
        )
    if spec.activation == ELU:
        return F.elu(z, spec.negative_slope)
    if spec.activation in (GELU, GELU_BY_TANH):
        return F.gelu(z, approximate="none" if spec.activation == GELU else "tanh")
    return _WITHOUT_OPTIONS[spec.activation](z) if spec.activation in _WITHOUT_OPTIONS else z
