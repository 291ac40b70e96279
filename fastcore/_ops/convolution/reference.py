"""The convolution and its gradients, by torch's own ops."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fastcore._ops.convolution.spec import Geometry


def forward(input: Tensor, weight: Tensor, bias: Tensor | None, geometry: Geometry) -> Tensor:
    return torch.convolution(input, weight, bias, *geometry.torch_arguments())


def backward(
    upstream: Tensor, input: Tensor, weight: Tensor, geometry: Geometry, needed: Sequence[bool]
) -> tuple[Tensor | None, ...]:
    """The gradients of the input, the weight and the bias, or None for each that is not `needed`."""
    bias_shape = [upstream.shape[1]] if needed[2] else None
    found = torch.ops.aten.convolution_backward(
        upstream, input, weight, bias_shape, *geometry.torch_arguments(), list(needed)
    )
    return tuple(gradient if wanted else None for gradient, wanted in zip(found, needed, strict=True))
