"""The convolution and its gradients, by torch's own ops."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from fastcore._ops.convolution.spec import Geometry


def forward(input: Tensor, weight: Tensor, bias: Tensor | None, geometry: Geometry) -> Tensor:
    if geometry.end_padding:
        input, geometry = F.pad(input, _widths(geometry)), _unpadded(geometry)
    return torch.convolution(input, weight, bias, *geometry.torch_arguments())


def backward(
    upstream: Tensor, input: Tensor, weight: Tensor, geometry: Geometry, needed: Sequence[bool]
) -> tuple[Tensor | None, ...]:
    """The gradients of the input, the weight and the bias, or None for each that is not `needed`."""
    if geometry.end_padding:
        widths = _widths(geometry)
        of_padded, *others = backward(upstream, F.pad(input, widths), weight, _unpadded(geometry), needed)
        return of_padded if of_padded is None else F.pad(of_padded, [-width for width in widths]), *others
    bias_shape = [upstream.shape[1]] if needed[2] else None
    found = torch.ops.aten.convolution_backward(
        upstream, input, weight, bias_shape, *geometry.torch_arguments(), list(needed)
    )
    return tuple(gradient if wanted else None for gradient, wanted in zip(found, needed, strict=True))


def _widths(geometry: Geometry) -> list[int]:
    """As `F.pad` takes them."""
    return [width for pair in zip(geometry.padding[::-1], geometry.end_padding[::-1], strict=True) for width in pair]


def _unpadded(geometry: Geometry) -> Geometry:
    return geometry._replace(padding=(0,) * len(geometry.padding), end_padding=())
