"""Which voxels each output reads along one axis, for the ops that treat each channel alone (csrc/channelwise/)."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Sequence
from typing import Any

from fastcore._ops.select import extension

FEWEST_CHANNELS = 4  # the kernels fill their vectors with channels
WIDEST_ROW = 4096  # and hold several whole rows on each thread


class Axis:
    """A sparse matrix. Each link is an output, an input and a factor. A zero factor still passes on a NaN."""

    def __init__(self, inputs: int, outputs: int, links: Iterable[tuple[int, int, float]]) -> None:
        self.inputs, self.outputs, self.links = inputs, outputs, sorted(links)

    @functools.cached_property
    def transposed(self) -> Axis:
        return Axis(self.outputs, self.inputs, ((input, output, factor) for output, input, factor in self.links))

    @functools.cached_property
    def compiled(self) -> Any:
        return extension().Axis(self.inputs, self.outputs, self.links)


@functools.lru_cache(maxsize=512)
def windows(inputs: int, outputs: int, kernel: int, stride: int, padding: int, dilation: int = 1) -> Axis:
    """A sliding window, without the taps that fall on the padding. A link's factor is the number of its tap."""
    links = ((i, i * stride - padding + tap * dilation, tap) for i in range(outputs) for tap in range(kernel))
    return Axis(inputs, outputs, (link for link in links if 0 <= link[1] < inputs))


_FLAT = Axis(1, 1, [(0, 0, 1.0)])


def three_compiled(axes: Sequence[Axis]) -> list[Any]:
    """With a depth of one if there is none."""
    return [axis.compiled for axis in (_FLAT, *axes)[-3:]]


def why_not_images(*shapes: Sequence[int]) -> str | None:
    """Why the kernels do not suit an op with an input and an output of these shapes."""
    if shapes[0][1] < FEWEST_CHANNELS:
        return "it has too few channels to fill a vector"
    is_huge = any(max(shape[2:]) > WIDEST_ROW or math.prod(shape[2:]) >= 1 << 31 for shape in shapes)
    return "its images are too large" if is_huge else None
