"""Convolutions on the CPU, with the arguments and the result of `torch.convolution`."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor


def convolution(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    transposed: bool,
    output_padding: Sequence[int],
    groups: int,
) -> Tensor:
    """`torch.convolution` of a batch of 2-D or 3-D images, by the path that `route` names."""
    return torch.convolution(input, weight, bias, stride, padding, dilation, transposed, output_padding, groups)


def route(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    transposed: bool,
    output_padding: Sequence[int],
    groups: int,
) -> str:
    """The path that `convolution` takes with these arguments, in a few words."""
    return "torch's convolution"
