"""The gather behind fused augmentation: what a backend is given, and the tables that the compiled ones read.

A backend's `gather(plans, out)` fills a contiguous (batch, channel, depth, height, width) tensor, one sample from each
plan. reference.py defines it. A 2-D image has a depth of 1.
"""

from __future__ import annotations

from array import array
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

COPY, NEAREST, LINEAR = range(3)
ZEROS, BORDER, REFLECTION = range(3)

# The codes of csrc/dtype.h.
OUTPUTS = {torch.float32: 0, torch.float16: 1, torch.bfloat16: 2, torch.float64: 3, torch.uint8: 4, torch.bool: 4}
OUTPUTS |= {torch.int8: 5, torch.int16: 6, torch.int32: 7, torch.int64: 8}


class Hole(NamedTuple):
    start: tuple[int, ...]
    stop: tuple[int, ...]
    fill: np.ndarray  # for each channel


class Plan:
    """A window on a source, perhaps resampled, then scaled and shifted, then with holes."""

    def __init__(self, source: Tensor) -> None:
        lead = 4 - source.dim()
        self.source = source
        self.offset = 0  # of the window's first element
        self.strides = (0,) * lead + source.stride()[1:]  # the window's, which may be negative
        self.window = self.size = (1,) * lead + tuple(source.shape[1:])  # its shape, and the output's
        self.mode, self.padding = COPY, ZEROS
        # For each output axis, a (3, size) array of what its indices add to the three coordinates in the window.
        self.steps: tuple[np.ndarray, ...] = ()
        self.intensity: np.ndarray | None = None  # each channel's gain, and then its bias
        self.holes: tuple[Hole, ...] = ()


def tables(plans: Sequence[Plan], channels: int) -> tuple[bytes, bytes]:
    """The rows of gather::Plan in kernels/_gather.h, and the floats that they point into."""
    rows, numbers = array("q"), array("f")
    neutral = [1.0] * channels + [-0.0] * channels  # adding +0 would change a -0
    for plan in plans:
        source = plan.source
        rows.extend((source.data_ptr() + plan.offset * source.itemsize, OUTPUTS[source.dtype], source.stride(0)))
        rows.extend((*plan.strides, *plan.window, plan.mode, plan.padding, len(numbers), len(plan.holes)))
        numbers.extend(neutral if plan.intensity is None else plan.intensity.ravel().tolist())
        for hole in plan.holes:
            numbers.extend((*hole.start, *hole.stop, *hole.fill.tolist()))
        for steps in plan.steps:
            numbers.frombytes(steps.astype(np.float32).tobytes())
    return rows.tobytes(), numbers.tobytes()
