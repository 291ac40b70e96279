"""The stages of a lazy image: work on its voxels that is recorded, and not yet done.

A `Pass` reads a source through a `Resample` and runs a pointwise program on each voxel. Its source is a tensor or an
earlier pass, so an image's stages form a chain. A `Reduce` stands in a program for instructions that depend on the
image's own statistics. Stages always have three spatial axes; a 2-D image has a depth of 1.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fastcore._ops.gather.spec import (
    ADD_BUFFER,
    COPY,
    FILL_BOX,
    FILL_OUTSIDE_BOX,
    LINEAR,
    SEPARABLE,
    ZEROS,
    Instruction,
    Plan,
    Taps,
)

_NO_SHIFT = (0, 0, 0)
_OUT_OF_REACH = 2**20  # an origin from which no later padding brings the window back into view
BOX_OPCODES = (FILL_BOX, FILL_OUTSIDE_BOX)
POSITIONAL_OPCODES = (*BOX_OPCODES, ADD_BUFFER)

Orientation = tuple[tuple[int, bool], ...]  # for each output axis, the source's axis and whether it is reversed
UNCHANGED_ORIENTATION: Orientation = ((0, False), (1, False), (2, False))


class Resample:
    """Which source voxels each output voxel reads. The fields are those of the gather's `Plan`.

    Fields are replaced and never changed in place, so that a shallow copy is independent.
    """

    offset = 0
    mode, padding = COPY, ZEROS
    origin: tuple[int, ...] = _NO_SHIFT
    steps: tuple[np.ndarray, ...] = ()
    displacement: Tensor | None = None
    taps: tuple[Taps | None, ...] = (None, None, None)

    def __init__(self, size: tuple[int, ...], strides: tuple[int, ...]) -> None:
        self.window = self.size = size
        self.strides = strides

    def copy(self) -> Resample:
        twin = Resample.__new__(Resample)
        twin.__dict__ = self.__dict__.copy()
        return twin

    @property
    def is_window(self) -> bool:
        """Whether the output is the window as it lies: no padding, lookup or interpolation."""
        return self.mode == COPY and self.origin == _NO_SHIFT and self.size == self.window

    @property
    def interpolates(self) -> bool:
        if self.mode == SEPARABLE:
            return any(taps is not None and taps.weights is not None for taps in self.taps)
        return self.mode == LINEAR

    def take(self, axis: int, start: int, count: int, step: int) -> None:
        """Keep `count` outputs along an axis, from `start`, going forwards (step 1) or backwards (step -1)."""
        if self.mode == COPY and (self.origin[axis] or self.size[axis] != self.window[axis]):
            self.shift(axis, start if step == 1 else start - count + 1, count)
            if step == -1:
                self._take_window(axis, self.window[axis] - 1, self.window[axis], -1)
                self.origin = replaced(self.origin, axis, self.window[axis] - count - self.origin[axis])
            return
        if self.mode == COPY or (self.mode == SEPARABLE and self.taps[axis] is None):
            self._take_window(axis, start, count, step)
            self.size = replaced(self.size, axis, count)
        else:
            self.look_up(axis, np.arange(start, start + step * count, step))

    def shift(self, axis: int, start: int, count: int) -> None:
        """In mode COPY, keep `count` outputs from `start`. Those beyond either end are 0."""
        origin, length = self.origin[axis] + start, self.window[axis]
        first, last = max(origin, 0), min(origin + count, length)
        # The window shrinks to what is in view, so that later padding cannot uncover what was cropped.
        if first < last:
            self._take_window(axis, first, last - first, 1)
        self.origin = replaced(self.origin, axis, origin - first if first < last else _OUT_OF_REACH)
        self.size = replaced(self.size, axis, count)

    def look_up(self, axis: int, indices: np.ndarray) -> None:
        """Let output i along an axis be today's output `indices[i]`. In mode COPY there must be no padding."""
        if self.steps:
            self.steps = replaced(self.steps, axis, self.steps[axis][:, indices])
        else:
            old = self.taps[axis]
            new = (
                Taps(indices.astype(np.int32)[:, None])
                if old is None
                else Taps(old.indices[indices], None if old.weights is None else old.weights[indices])
            )
            self.mode, self.taps = SEPARABLE, replaced(self.taps, axis, new)
        self.size = replaced(self.size, axis, len(indices))

    def fold_padding_into_taps(self) -> None:
        """Make `taps` that read the padded output of mode COPY read the window, with no weight on the zeros."""
        for axis, (origin, size, length) in enumerate(zip(self.origin, self.size, self.window, strict=True)):
            if origin or size != length:
                indices, weights = self.taps[axis] or Taps(np.arange(size, dtype=np.int32)[:, None])
                indices = indices + np.int32(origin)
                inside = ((indices >= 0) & (indices < length)).astype(np.float32)
                folded = Taps(indices.clip(0, length - 1), inside if weights is None else inside * weights)
                self.taps = replaced(self.taps, axis, folded)
        self.origin = _NO_SHIFT

    def permute(self, permuted: itemgetter[Any]) -> None:
        """Reorder the output's axes."""
        self.size = permuted(self.size)
        if self.steps:
            self.steps = permuted(self.steps)
        else:
            self.window, self.strides = permuted(self.window), permuted(self.strides)
            self.origin, self.taps = permuted(self.origin), permuted(self.taps)

    def _take_window(self, axis: int, start: int, count: int, step: int) -> None:
        self.offset += start * self.strides[axis]
        self.window = replaced(self.window, axis, count)
        if step == -1:
            self.strides = replaced(self.strides, axis, -self.strides[axis])


def upload_window(source: Tensor, resample: Resample, device: torch.device) -> Tensor:
    """Copy the window's voxels from the host to `device`, with no sync, and point `resample` at the returned copy."""
    lead = 4 - source.dim()
    window, strides = resample.window[lead:], resample.strides[lead:]

    def reversed_extent(steps: Sequence[int]) -> int:
        """The elements from the window's lowest address to its first voxel."""
        return sum((1 - length) * step for length, step in zip(window, steps, strict=True) if step < 0)

    lowest = source.storage_offset() + resample.offset - reversed_extent(strides)
    view = source.as_strided((len(source), *window), (source.stride(0), *map(abs, strides)), lowest)
    uploaded = torch.empty_like(view, pin_memory=device.type == "cuda").copy_(view).to(device, non_blocking=True)
    strides = tuple(-new if old < 0 else new for old, new in zip(strides, uploaded.stride()[1:], strict=True))
    resample.offset, resample.strides = reversed_extent(strides), (0,) * lead + strides
    return uploaded


class Reduce:
    """Measures what a pass would output, and turns the result into instructions.

    `derive` gets the float64 (C, 5) tensor of `fastcore._ops.gather.statistics`, on the image's device.
    """

    opcode = -1  # so that a program's entries can be told apart by this field alone

    def __init__(self, measured: Pass, nonzero: bool, derive: Callable[[Tensor], Sequence[Instruction]]) -> None:
        self.measured, self.nonzero, self.derive = measured, nonzero, derive
        self.instructions: Sequence[Instruction] | None = None  # once it has run


Program = tuple[Instruction | Reduce, ...]


class Pass:
    """One pass over the voxels. With `argmax`, it stores only the index of each voxel's largest channel."""

    argmax = False
    result: Tensor | None = None  # once it has run

    def __init__(
        self,
        source: Tensor | Pass,
        resample: Resample,
        source_program: Program,
        program: Program,
        shape: tuple[int, ...],
        dtype: torch.dtype,
        device: torch.device,
        backend: str,
    ) -> None:
        self.source, self.resample, self.source_program, self.program = source, resample, source_program, program
        self.shape, self.dtype, self.device, self.backend = shape, dtype, device, backend  # of its contiguous result

    def plan(self) -> Plan:
        """What the gather is given. The pass's source and reductions must have run."""
        source = self.source.result if isinstance(self.source, Pass) else self.source
        assert source is not None
        plan = Plan.__new__(Plan)
        plan.__dict__ = vars(self.resample) | {"source": source}
        if self.program:
            plan.program = _instructions(self.program)
        if self.source_program:
            plan.source_program = _instructions(self.source_program)
        return plan

    def finish(self, result: Tensor) -> None:
        """Keep the result, and free what it was made from."""
        self.result = self.source = result
        self.source_program = self.program = ()


def _instructions(program: Program) -> tuple[Instruction, ...]:
    found: list[Instruction] = []
    for entry in program:
        found += (entry.instructions or ()) if isinstance(entry, Reduce) else (entry,)
    return tuple(found)


def with_boxes_taken(program: Program, axis: int, start: int, count: int, step: int) -> Program:
    """The program for outputs that `Resample.take` has cropped or flipped, or that have been padded."""

    def moved(entry: Any) -> Instruction:
        low, high = entry.a[axis] - start, entry.b[axis] - start
        low, high = (low, high) if step == 1 else (1 - high, 1 - low)
        low, high = min(max(low, 0), count), min(max(high, 0), count)
        return Instruction(entry.opcode, replaced(entry.a, axis, low), replaced(entry.b, axis, high), entry.c)

    return tuple(moved(entry) if entry.opcode in BOX_OPCODES else entry for entry in program)


def with_boxes_permuted(program: Program, permuted: itemgetter[Any]) -> Program:
    """The program for outputs whose axes have been reordered."""

    def moved(entry: Any) -> Instruction:
        return Instruction(entry.opcode, permuted(entry.a), permuted(entry.b), entry.c)

    return tuple(moved(entry) if entry.opcode in BOX_OPCODES else entry for entry in program)


def replaced(items: tuple[Any, ...], index: int, item: Any) -> tuple[Any, ...]:
    return (*items[:index], item, *items[index + 1 :])
