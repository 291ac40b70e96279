"""What a convolution's kernels are told, and the form in which the C++ takes it."""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

# The passes of a layer. Each may have a kernel of its own.
PASSES = OUTPUT, INPUT_GRADIENT, WEIGHT_GRADIENT, BIAS_GRADIENT = (
    "output",
    "input's gradient",
    "weight's gradient",
    "bias's gradient",
)


class Geometry(NamedTuple):
    """A convolution's options. Each tuple has one number per spatial axis, or for `dilation` one for all."""

    stride: tuple[int, ...]
    padding: tuple[int, ...]
    transposed: bool
    output_padding: tuple[int, ...]
    dilation: tuple[int, ...] = (1,)
    groups: int = 1
    # If a layer of its own pads the input: the zeros after each axis. `padding` then has those before it.
    end_padding: tuple[int, ...] = ()
    is_channels_last: bool = False  # the output and the gradients, as torch would make them

    @property
    def dilations(self) -> tuple[int, ...]:
        """One for each spatial axis."""
        return self.dilation * len(self.stride) if len(self.dilation) == 1 else self.dilation

    @functools.lru_cache(maxsize=4096)  # noqa: B019  # a geometry is a few numbers
    def output_shape(self, input: tuple[int, ...], weight: tuple[int, ...]) -> tuple[int, ...]:
        """From the shapes of the input and the weight."""
        spans = [(taps - 1) * dilation + 1 for taps, dilation in zip(weight[2:], self.dilations, strict=True)]
        axes = zip(input[2:], spans, self.stride, self.padding, self.output_padding, strict=True)
        if self.transposed:
            return input[0], weight[1] * self.groups, *[(n - 1) * s - 2 * p + k + extra for n, k, s, p, extra in axes]
        ends = zip(axes, self.end_padding or self.padding, strict=True)
        return input[0], weight[0], *[(n + p + end - k) // s + 1 for (n, k, s, p, _), end in ends]

    def torch_arguments(self) -> tuple[tuple[int, ...], tuple[int, ...], tuple[int, ...], bool, tuple[int, ...], int]:
        """What `torch.convolution` takes after the tensors."""
        return self.stride, self.padding, self.dilation, self.transposed, self.output_padding, self.groups


class Layer(NamedTuple):
    """All that the choice of a kernel may depend on. Timing the kernels would let two runs round differently."""

    input: tuple[int, ...]  # (batch, channel, ...)
    weight: tuple[int, ...]
    geometry: Geometry
    isa: str
    has_threads: bool  # more than one, on which torch's own choice depends

    @property
    def positions(self) -> int:
        """How many times each weight is used."""
        grid = self.input if self.geometry.transposed else self.geometry.output_shape(self.input, self.weight)
        return grid[0] * math.prod(grid[2:])


def along_three_axes(values: Sequence[int], for_depth: int) -> tuple[int, ...]:
    return (for_depth, *values)[-3:]
