"""A lazy image: its transforms are recorded, and not yet applied."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fastcore._lazy.compact import CompactArray
from fastcore._lazy.stages import (
    POSITIONAL_OPCODES,
    UNCHANGED_ORIENTATION,
    Pass,
    Program,
    Reduce,
    Resample,
    replaced,
    upload_window,
    with_boxes_permuted,
    with_boxes_taken,
)
from fastcore._ops.gather.spec import (
    ADD_BUFFER,
    CAST,
    COPY,
    FILL_BOX,
    FILL_OUTSIDE_BOX,
    POWER,
    SEPARABLE,
    Instruction,
    Taps,
)


class LazyImage:
    """A channel-first 2-D or 3-D image, as a source and the pass that is being built on it.

    Each method adds to that pass where it can, and otherwise closes it and starts another on its result. The methods
    change voxels only, and take one entry for each spatial axis. `metadata` is what a library keeps beside the
    voxels, and a rule changes it to match. Here it needs only `copy()`, the result's type as `kind`, and that type's
    `final_attributes()`.

    A cached source may wait in host memory while `device` is a GPU. It stays there through crops, flips and pads.
    """

    cached: CompactArray | None = None  # the cached array whose values are `source`, if there is one

    def __init__(self, source: Tensor, dtype: torch.dtype, metadata: Any, backend: str, is_borrowed: bool) -> None:
        self.channels, self.ndim, self.device = source.shape[0], source.dim(), source.device
        self.dtype = dtype  # the one that MONAI would have now; the source's may be narrower
        self.metadata, self.backend = metadata, backend
        self.start_pass(source)
        self.is_borrowed = is_borrowed  # the result must be a copy, as when others read the source too

    def start_pass(self, source: Tensor | Pass) -> None:
        """Drop the open pass, and read `source` as it is."""
        lead = self._lead = 4 - self.ndim  # 1 for a 2-D image, since stages always have three axes
        size = (1,) * lead + tuple(source.shape[1:])
        strides = (size[1] * size[2], size[2], 1) if isinstance(source, Pass) else (0,) * lead + source.stride()[1:]
        self.source, self.resample = source, Resample(size, strides)
        self.source_program: Program = ()  # runs on the source's voxels, before a separable resampling
        self.program: Program = ()  # runs on the output's voxels
        self.is_identity = True  # the open pass changes nothing
        self.is_borrowed, self.cached = False, None
        self.orientation = UNCHANGED_ORIENTATION  # the open pass's flips and permutations

    def upload(self) -> None:
        """If the source waits in host memory, copy the part of it that is still in view to the image's device."""
        if isinstance(self.source, Tensor) and self.source.device != self.device:
            self.source = upload_window(self.source, self.resample, self.device)

    def replace_values(self, values: Tensor) -> None:
        """Let the image be a new tensor that nobody else holds, with as many axes and on the same device."""
        self.channels, self.dtype = len(values), values.dtype
        self.start_pass(values)

    def copy(self) -> LazyImage:
        """An independent image. The two share the stages that are closed, which run once."""
        self.is_borrowed = True
        return self.snapshot()

    def snapshot(self) -> LazyImage:
        """A copy to roll back to. Go on with either it or this image, never with both."""
        twin = LazyImage.__new__(LazyImage)
        twin.__dict__ = self.__dict__.copy()
        twin.resample, twin.metadata = self.resample.copy(), self.metadata.copy()
        return twin

    @property
    def spatial_shape(self) -> tuple[int, ...]:
        return self.resample.size[self._lead :]

    @property
    def shape(self) -> tuple[int, ...]:
        return (self.channels, *self.resample.size[self._lead :])

    @property
    def narrow_dtype(self) -> torch.dtype:
        """A dtype that holds the values exactly: the source's, if the open pass only moves voxels."""
        moves_only = not (self.program or self.source_program or self.resample.interpolates)
        return self.source.dtype if moves_only and self.source.dtype.itemsize < self.dtype.itemsize else self.dtype

    @property
    def is_zero_padded(self) -> bool:
        """Whether the open pass adds zeros around a window, and does nothing more."""
        return self.resample.mode == COPY and not self.resample.is_window and not self.program

    def open_pass(self, dtype: torch.dtype) -> Pass:
        """The pass that makes this image, in `dtype`. It is valid until the image next changes."""
        self.upload()
        program = self.program
        if program and isinstance(last := program[-1], Instruction) and last.opcode == CAST and last.a == dtype:
            program = program[:-1]  # writing the output casts anyway
        resample = self.resample
        return Pass(self.source, resample, self.source_program, program, self.shape, dtype, self.device, self.backend)

    def close_pass(self) -> None:
        """Let later steps read the stored result of the steps so far."""
        if not self.is_identity:
            self.start_pass(self.open_pass(self.narrow_dtype))

    def crop(self, starts: Sequence[int], sizes: Sequence[int]) -> None:
        """Keep a box that lies inside the image and is not empty."""
        for axis, start, size in zip(range(self._lead, 3), starts, sizes, strict=True):
            if size != self.resample.size[axis]:
                self._take(axis, start, size, 1)

    def flip(self, spatial_axis: int) -> None:
        axis = spatial_axis + self._lead
        length = self.resample.size[axis]
        self._take(axis, length - 1, length, -1)
        source_axis, is_flipped = self.orientation[axis]
        self.orientation = replaced(self.orientation, axis, (source_axis, not is_flipped))
        self.is_borrowed = True  # two flips leave the window as it was, but MONAI's result is a copy

    def permute(self, order: Sequence[int]) -> None:
        """The new spatial axis i is the old axis `order[i]`."""
        self._close_if_per_voxel_data()
        permuted = itemgetter(*order) if self.ndim == 4 else itemgetter(0, order[0] + 1, order[1] + 1)
        self.resample.permute(permuted)
        self.orientation = permuted(self.orientation)
        self.program, self.is_identity = self.program and with_boxes_permuted(self.program, permuted), False

    def pad(self, widths: Sequence[Sequence[int]], value: float = 0.0) -> None:
        """Add (before, after) voxels along each axis. `value` must be one that the image's dtype holds."""
        if not any(before or after for before, after in widths):
            return
        self._close_if_per_voxel_data()
        resample, old_shape = self.resample, self.spatial_shape
        pads_with_zeros = resample.mode == COPY and not self.program
        for axis, (before, after), length in zip(range(self._lead, 3), widths, old_shape, strict=True):
            if before or after:
                if resample.mode == COPY:
                    resample.shift(axis, -before, before + length + after)
                else:
                    resample.look_up(axis, np.arange(-before, length + after).clip(0, length - 1))
                self.program = with_boxes_taken(self.program, axis, -before, before + length + after, 1)
        if value != 0 or not pads_with_zeros:
            starts = [before for before, _ in widths]
            stops = [start + length for start, length in zip(starts, old_shape, strict=True)]
            self._fill(FILL_OUTSIDE_BOX, starts, stops, value)
        self.is_identity, self.is_borrowed = False, True  # MONAI's result is a copy, even if a crop undoes this

    def look_up(self, indices: Sequence[np.ndarray | None]) -> None:
        """Let voxel i along each axis be the old voxel `indices[axis][i]`, exactly. None leaves an axis alone."""
        is_padded = self.resample.mode == COPY and not self.resample.is_window
        if is_padded or self.resample.displacement is not None or self._program_is_positional():
            self.close_pass()
        self.upload()  # now, so that the crops that follow share one copy
        for axis, chosen in zip(range(self._lead, 3), indices, strict=True):
            if chosen is not None:
                self.resample.look_up(axis, chosen)
                self.is_identity = False

    def resample_separably(self, taps: Sequence[Taps | None]) -> None:
        """Resample or filter along each axis in turn. The result is float32."""
        if not (self.resample.is_window or self.is_zero_padded) or self._program_is_positional():
            self.close_pass()
        self.upload()  # now, so that the crops that follow share one copy
        resample = self.resample
        resample.taps = (*(None,) * self._lead, *taps)
        if not resample.is_window:
            resample.fold_padding_into_taps()
        resample.mode = SEPARABLE
        sizes = zip(resample.taps, resample.window, strict=True)
        resample.size = tuple(length if along is None else len(along.indices) for along, length in sizes)
        self.source_program, self.program = self.program, ()
        self.dtype, self.is_identity = torch.float32, False

    def warp(self, steps: Sequence[np.ndarray], mode: int, padding: int, displacement: Tensor | None = None) -> None:
        """Sample the image at any coordinates, in mode NEAREST or LINEAR. The result is float32.

        Output voxel (i, j, k) reads the voxel coordinates `steps[0][:, i] + steps[1][:, j] + steps[2][:, k]`, plus
        `displacement[:, i, j, k]`. Both have one row for each spatial axis.
        """
        if not self.resample.is_window or self.program:
            self.close_pass()
        self.upload()  # now, so that the crops that follow share one copy
        resample = self.resample
        if self._lead:
            steps = [np.zeros((3, 1)), *(np.concatenate([np.zeros((1, axis.shape[1])), axis]) for axis in steps)]
            if displacement is not None:
                displacement = torch.cat([torch.zeros_like(displacement[:1]), displacement])[:, None]
        resample.mode, resample.padding, resample.displacement = mode, padding, displacement
        resample.steps, resample.size = tuple(steps), tuple(axis.shape[1] for axis in steps)
        self.dtype, self.is_identity = torch.float32, False

    def apply(self, *instructions: Instruction | Reduce) -> None:
        """Compute on each voxel in float32, or in float64 for such an image, and round to the image's dtype."""
        before = (Instruction(CAST, torch.float64),) if self.dtype == torch.float64 else ()
        after = () if self.dtype in (torch.float32, torch.float64) else (Instruction(CAST, self.dtype),)
        self.program, self.is_identity = (*self.program, *before, *instructions, *after), False

    def add_buffer(self, buffer: Tensor) -> None:
        """Add a contiguous float32 tensor on the image's device, of its shape or with one channel."""
        self.apply(Instruction(ADD_BUFFER, buffer.view(len(buffer), *self.resample.size)))

    def fill_box(self, starts: Sequence[int], stops: Sequence[int], value: Any) -> None:
        """`value` is a number that the image's dtype holds, or one for each channel."""
        self._fill(FILL_BOX, starts, stops, value)

    def reduce(self, derive: Callable[[Tensor], Sequence[Instruction]], nonzero: bool = False) -> Reduce:
        """A stage for `apply` that measures the image as it is now, or its nonzero voxels. See `Reduce`."""
        # Measuring reads the open pass once, and the result reads it again. Only cheap work is worth doing twice.
        if self.resample.mode != COPY or any(entry.opcode == POWER for entry in self.program):
            self.close_pass()
        self.upload()
        fields = (self.source_program, self.program, self.shape, self.dtype, self.device, self.backend)
        return Reduce(Pass(self.source, self.resample.copy(), *fields), nonzero, derive)

    def cast(self, dtype: torch.dtype) -> None:
        """As `Tensor.to(dtype)`."""
        if dtype == self.dtype:
            return
        if dtype == torch.float64 and (self.program or self.resample.interpolates):
            self.close_pass()  # or the steps so far would run in float64 too
        if not _holds_exactly(dtype, self.narrow_dtype):
            self.program += (Instruction(CAST, dtype),)
            self.is_identity = False
        self.dtype, self.cached = dtype, None
        self.is_borrowed |= isinstance(self.source, Tensor)  # MONAI's result is a copy, even after a cast back

    def argmax(self, dtype: torch.dtype) -> None:
        """Replace the channels by the index of the largest. The channels are never written to memory."""
        labels = self.open_pass(torch.float32)
        self.channels, self.dtype = 1, torch.uint8 if self.channels <= 256 else torch.int32
        if self.device.type != "cpu":
            self.dtype = dtype  # there, a pass that widens them would cost a launch
        labels.argmax, labels.shape, labels.dtype = True, self.shape, self.dtype
        self.start_pass(labels)
        self.cast(dtype)

    def _take(self, axis: int, start: int, count: int, step: int) -> None:
        if self.program or self.resample.displacement is not None:
            self._close_if_per_voxel_data()
            self.program = with_boxes_taken(self.program, axis, start, count, step)
        self.resample.take(axis, start, count, step)
        self.is_identity = False

    def _fill(self, opcode: int, starts: Sequence[int], stops: Sequence[int], value: Any) -> None:
        box = (0,) * self._lead + tuple(map(int, starts)), (1,) * self._lead + tuple(map(int, stops))
        self.program, self.is_identity = (*self.program, Instruction(opcode, *box, value)), False

    def _program_is_positional(self) -> bool:
        """Whether an instruction depends on where a voxel lies, as filling a box does."""
        return any(entry.opcode in POSITIONAL_OPCODES for entry in self.program)

    def _close_if_per_voxel_data(self) -> None:
        """A buffer or a displacement has a value for each output voxel, and would have to be moved with them."""
        if self.resample.displacement is not None or any(entry.opcode == ADD_BUFFER for entry in self.program):
            self.close_pass()


@functools.cache
def _holds_exactly(wide: torch.dtype, narrow: torch.dtype) -> bool:
    """Whether every value of `narrow` is also one of `wide`."""
    if wide == narrow or narrow == torch.bool:
        return True
    if wide == torch.bool or (narrow.is_floating_point and not wide.is_floating_point):
        return False
    if wide.is_floating_point:
        return wide.itemsize > narrow.itemsize
    return torch.iinfo(wide).min <= torch.iinfo(narrow).min and torch.iinfo(wide).max >= torch.iinfo(narrow).max
