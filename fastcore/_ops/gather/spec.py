"""The gather behind fused transforms: what a backend is given. reference.py defines the results.

A plan reads a window on a source image, perhaps resamples it, and runs a short program on each voxel. It always has
three spatial axes: a 2-D image has a depth of 1.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

COPY, NEAREST, LINEAR, SEPARABLE = range(4)
ZEROS, BORDER, REFLECTION = range(3)

# The opcodes, in the order of gather::Opcode in kernels/_gather.h. `v` is the voxel's value.
ADD = 0  # v + a
SUBTRACT = 1  # v - a
MULTIPLY = 2  # v * a
DIVIDE = 3  # v / a
POWER = 4  # v ** a
CLAMP = 5  # v within [a, b]. None is no bound, and NaN stays
NORMALIZE_NONZERO = 6  # (v - a) / b where v != 0
KEEP_ABOVE = 7  # v if v > a, else b
KEEP_BELOW = 8  # v if v < a, else b
ADD_BUFFER = 9  # v + a[channel, voxel], for a float32 tensor of shape (C or 1, *size)
FILL_BOX = 10  # c at the output indices from the 3-tuple a up to the 3-tuple b, else v
FILL_OUTSIDE_BOX = 11  # v at those indices, else c
CAST = 12  # the value that `.to(a)` would give, for a torch dtype

# The codes of csrc/dtype.h.
OUTPUTS = {torch.float32: 0, torch.float16: 1, torch.bfloat16: 2, torch.float64: 3, torch.uint8: 4, torch.bool: 4}
OUTPUTS |= {torch.int8: 5, torch.int16: 6, torch.int32: 7, torch.int64: 8}

# The dtypes with values that float32 cannot hold.
WIDE = frozenset({torch.float64, torch.int32, torch.int64, torch.uint32, torch.uint64})

Box = tuple[tuple[int, ...], tuple[int, ...]]  # three first indices, and three that are one past the last


class Instruction(NamedTuple):
    """One step of a program. It rounds as a separate torch op would.

    A numeric operand is a float, a NumPy array with one value per channel, or a float32 tensor of shape () or (C,) on
    the source's device.
    """

    opcode: int
    a: Any = None
    b: Any = None
    c: Any = None


class Taps(NamedTuple):
    """Output index i along an axis is the sum over k of `weights[i, k] * window[indices[i, k]]`.

    A tap of weight 0 is absent, so it spreads no NaN. Without weights, K is 1 and the values are looked up unchanged.
    """

    indices: np.ndarray  # int32, (size, K), all inside the window
    weights: np.ndarray | None = None  # float32, (size, K)


class Plan:
    """How to make one output image from a (C, D, H, W) or (C, H, W) source of any strides."""

    offset = 0  # of the window's first element from the source's, in elements
    mode, padding = COPY, ZEROS  # `padding` is for NEAREST and LINEAR
    # COPY: output voxel i reads window voxel i + origin, and is 0 where that lies outside the window.
    origin: tuple[int, ...] = (0, 0, 0)
    # NEAREST, LINEAR: for each output axis, a (3, size) array of what its indices add to the window's coordinates.
    steps: tuple[np.ndarray, ...] = ()
    # NEAREST, LINEAR: float32, (3, *size), added to the coordinates that `steps` give.
    displacement: Tensor | None = None
    # SEPARABLE: None leaves an axis as it is.
    taps: tuple[Taps | None, ...] = (None, None, None)
    # SEPARABLE: applied to the source's values before they are resampled. It has no boxes and no buffer.
    source_program: tuple[Instruction, ...] = ()
    # Applied to each output voxel. The result is then converted to the output's dtype, as `.to` does.
    program: tuple[Instruction, ...] = ()

    def __init__(self, source: Tensor) -> None:
        lead = 4 - source.dim()
        self.source = source
        self.strides = (0,) * lead + source.stride()[1:]  # the window's, which may be negative
        self.window = self.size = (1,) * lead + tuple(source.shape[1:])  # its shape, and the output's


def interpolates(plan: Plan) -> bool:
    """Whether an output voxel can be a blend of source voxels."""
    if plan.mode == SEPARABLE:
        return any(taps is not None and taps.weights is not None for taps in plan.taps)
    return plan.mode == LINEAR


def needs_float64(plan: Plan, dtype: torch.dtype | None) -> bool:
    """Whether the plan's arithmetic is in float64 and not float32, for an output of that dtype."""
    instructions = plan.source_program + plan.program
    if dtype == torch.float64 or any(step.opcode == CAST and step.a == torch.float64 for step in instructions):
        return True
    starts_narrow = bool(instructions) and instructions[0].opcode == CAST and instructions[0].a == torch.float32
    return plan.source.dtype in WIDE and not starts_narrow
