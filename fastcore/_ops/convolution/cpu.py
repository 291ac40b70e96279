"""The convolution and its gradients in C++, which takes contiguous float32 tensors with three spatial axes."""

from collections.abc import Sequence

from torch import Tensor

from fastcore._ops.buffers import new_empty
from fastcore._ops.convolution.spec import Geometry
from fastcore._ops.memory import readable
from fastcore._ops.select import extension, threads


def forward(input: Tensor, weight: Tensor, bias: Tensor | None, geometry: Geometry) -> Tensor:
    output = new_empty(input, geometry.output_shape(input.shape, weight.shape))
    bias = None if bias is None else readable(bias).contiguous()
    extension().convolve(
        _volumes(input), _volumes(weight), bias, _volumes(output), *_axes(geometry), geometry.transposed, threads()
    )
    return output


def backward(
    upstream: Tensor, input: Tensor, weight: Tensor, geometry: Geometry, needed: Sequence[bool]
) -> tuple[Tensor | None, ...]:
    upstream, axes = _volumes(upstream), _axes(geometry)
    of_input = of_weight = of_bias = None
    if needed[0]:
        of_input = new_empty(input, input.shape)
        flipped = not geometry.transposed
        extension().convolve(upstream, _volumes(weight), None, _volumes(of_input), *axes, flipped, threads())
    if needed[1]:
        of_weight = weight.new_empty(weight.shape)
        pair = (upstream, _volumes(input)) if geometry.transposed else (_volumes(input), upstream)
        extension().convolution_weight_gradient(*pair, _volumes(of_weight), *axes, threads())
    if needed[2]:
        of_bias = upstream.new_empty(upstream.shape[1])
        extension().convolution_bias_gradient(upstream, of_bias, threads())
    return of_input, of_weight, of_bias


def _volumes(tensor: Tensor) -> Tensor:
    """Contiguous, and with a depth of one if it had none. A new, contiguous tensor keeps its memory."""
    tensor = readable(tensor).contiguous()
    return tensor if tensor.dim() == 5 else tensor.unsqueeze(2)


def _axes(geometry: Geometry) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The stride and the padding, along three axes."""
    return (1, *geometry.stride)[-3:], (0, *geometry.padding)[-3:]
