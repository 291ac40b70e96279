"""Chooses the kernel for each pass of a convolution: the first in `KERNELS` that takes it, or else torch's."""

from __future__ import annotations

import functools
import math
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastcore._compat.convolution_layout import gives_channels_last
from fastcore._ops.convolution import cpu, depthwise, products, reference, winograd
from fastcore._ops.convolution.spec import PASSES, Geometry, Layer
from fastcore._ops.convolution.widened import HALVES, Widened, instructions_for
from fastcore._ops.select import cpu_implementation, extension, threads

# The fastest first. Each module has `forward` and `backward` as reference.py does, and `why_not(layer, pass)`, which
# returns None to take a pass of a valid layer, or its reason to decline.
KERNELS: dict[str, ModuleType] = {
    "depthwise": depthwise,
    "Winograd": winograd,
    "matrix product": products,
    "direct": cpu,
}
# Those that may apply a norm to their input as they read it. Each has a `takes_prologue`.
WITH_PROLOGUE = winograd, products
# Those whose `forward` takes a `FoldedNorm`. The others compute so much that a pass more or less hardly shows.
WITH_FOLDED_NORM = depthwise, products
# Those that, in float32, beat torch's bfloat16 and float16 kernels on a CPU with such instructions for them.
FASTER_THAN_HALVES: dict[str, tuple[ModuleType, ...]] = {"vector": (depthwise, winograd), "matrix": ()}

MIN_MULTIPLICATIONS = 1 << 22  # below this, the calls through Python cost more than any kernel saves
_VECTOR, _LEAST_IN_USE = 8, 1 / 16  # for a tiny layer, torch has a kernel without vectors of channels
# A batch goes to oneDNN, which is slow to start, and first reorders the weights at the cost of this many positions.
_BATCH_COST, _REORDERING = 8, 16
SMALL = "its input is small, so torch's layer is faster"


class Choice(NamedTuple):
    kernels: tuple[Any, ...]  # one for each of `PASSES`, or none if torch runs them all
    text: str  # which they are, or why there are none
    is_channels_last: bool = False  # whether their output is

    def laid_out(self, geometry: Geometry) -> Geometry:
        return geometry._replace(is_channels_last=True) if self.is_channels_last else geometry


_UNKNOWN_LAYOUT = Choice((), "it may be channels-last, and only torch knows its output's layout")


def choose(input: Tensor, weight: Tensor, bias: Tensor | None, geometry: Geometry) -> Choice:
    """For dense CPU tensors in eager mode."""
    if input.dtype != torch.float32 and input.dtype not in HALVES:
        return Choice((), f"it is in {input.dtype}")
    if not cpu_implementation("convolution"):
        return Choice((), "the cpp backend is not in use")
    if weight.dtype != input.dtype or (bias is not None and bias.dtype != input.dtype):
        return Choice((), "its tensors differ in dtype")
    layer = Layer(input.shape, weight.shape, geometry, extension().isa(), threads() > 1)
    shapes = layer, None if bias is None else bias.shape, input.stride(), weight.stride()
    if input.dtype != torch.float32:
        return _widened(input.dtype, *shapes)
    if (choice := choose_by_shape(*shapes)) is not _UNKNOWN_LAYOUT or geometry.end_padding:
        return choice
    if (is_channels_last := gives_channels_last(input, weight, bias, *geometry.torch_arguments())) is None:
        return choice
    return choose_by_shape(layer._replace(geometry=geometry._replace(is_channels_last=is_channels_last)), shapes[1])


def _widened(dtype: torch.dtype, layer: Layer, bias: tuple[int, ...] | None, *strides: tuple[int, ...]) -> Choice:
    """Without instructions for the dtype, torch's own float32 kernels also beat its narrow ones."""
    instructions, (kernels, text, _) = instructions_for(dtype), choose_by_shape(layer, bias, *strides)
    if instructions:
        kernels = tuple(Widened(each) if each in FASTER_THAN_HALVES[instructions] else reference for each in kernels)
        if set(kernels) <= {reference}:
            return Choice((), f"it is in {dtype}, as under autocast, and this CPU has instructions for that")
    elif kernels:
        kernels = tuple(map(Widened, kernels))
    elif _is_large_and_usual(layer, bias, *strides):
        kernels, text = (Widened(reference),) * len(PASSES), "torch's kernel"
    return Choice(kernels, f"{text}, in float32" if kernels else text)


def _is_large_and_usual(layer: Layer, bias: tuple[int, ...] | None, *strides: tuple[int, ...]) -> bool:
    is_large = _is_valid(layer, bias) and layer.positions * math.prod(layer.weight) >= MIN_MULTIPLICATIONS
    return is_large and not any(map(_may_be_channels_last, layer[:2], strides))


@functools.lru_cache(maxsize=4096)
def choose_by_shape(layer: Layer, bias: tuple[int, ...] | None, *strides: tuple[int, ...]) -> Choice:
    """The strides are the input's and the weight's. Without them, the layer's geometry tells the output's layout."""
    if not _is_valid(layer, bias):
        return Choice((), "its input is not a batch of 2-D or 3-D images that fits it")
    if is_small(layer.input[0], layer.positions, math.prod(layer.weight), layer.geometry.groups, *layer.weight[:2]):
        return Choice((), SMALL)
    if any(map(_may_be_channels_last, layer[:2], strides)):
        return _UNKNOWN_LAYOUT
    names = [next((name for name in KERNELS if not KERNELS[name].why_not(layer, each)), "torch's") for each in PASSES]
    if layer.geometry.end_padding and set(names) != {"depthwise"}:
        return Choice((), "only the depthwise kernel takes another layer's padding")
    if set(names) == {"torch's"}:
        return Choice((), (depthwise if depthwise.is_depthwise(layer) else cpu).why_not(layer, PASSES[0]) or "")
    if names[-1] == "torch's" != names[-2]:  # with the bias's gradient, oneDNN always computes the weight's
        names[-1] = "direct"
    others = [f"{name} for the {each}" for name, each in zip(names[1:], PASSES[1:], strict=True) if name != names[0]]
    kernels = tuple(KERNELS.get(name, reference) for name in names)
    return Choice(kernels, ", ".join([f"{names[0]} kernel", *others]), layer.geometry.is_channels_last)


def is_small(samples: int, positions: int, weights: int, groups: int, *channels: int) -> bool:
    """For a layer with these channels on its two sides. torch takes as long for a few as for a vector of them."""
    if groups > 1:
        return positions * weights * depthwise.TORCH_COST < MIN_MULTIPLICATIONS
    if positions == samples > 1 and weights == math.prod(channels):  # as in squeeze-and-excitation
        return False
    in_use = max(min(channels[0], _VECTOR) * min(channels[1], _VECTOR) / _VECTOR**2, _LEAST_IN_USE)
    if samples > 1 and in_use == 1:
        return (positions + _REORDERING) * weights * _BATCH_COST < MIN_MULTIPLICATIONS
    return positions * weights < MIN_MULTIPLICATIONS * in_use


def _is_valid(layer: Layer, bias: tuple[int, ...] | None) -> bool:
    """Anything else is left to torch, which explains what is wrong."""
    input, weight, (stride, padding, transposed, output_padding, dilation, groups, *_) = layer[:3]
    axes = len(input) - 2
    return (
        axes in (2, 3)
        and {len(weight) - 2, len(stride), len(padding), len(output_padding)} == {axes}
        and len(dilation) in (1, axes)
        and groups >= 1
        and weight[0] % groups == 0
        and input[1] == (weight[0] if transposed else weight[1] * groups)
        and bias in (None, (weight[1] * groups if transposed else weight[0],))
        and min(padding) >= 0
        and min(dilation) >= 1
        and all(0 <= extra < (s if transposed else min(s, 1)) for s, extra in zip(stride, output_padding, strict=True))
        and min(*input, *weight, *layer.geometry.output_shape(input, weight)) > 0
    )


def _may_be_channels_last(shape: tuple[int, ...], strides: tuple[int, ...]) -> bool:
    """torch goes by the strides, even those of a single channel or tap, where `is_contiguous` does not."""
    inner_first = [strides[1], *strides[:1:-1]]
    return inner_first == sorted(inner_first) and strides != tuple(math.prod(shape[i + 1 :]) for i in range(len(shape)))
