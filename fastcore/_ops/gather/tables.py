"""The tables that the compiled backends read, and which plans they can describe. kernels/_gather.h has the layout."""

from __future__ import annotations

import math
from array import array
from collections.abc import Sequence
from struct import Struct
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from fastcore._ops.gather import spec
from fastcore._ops.gather.spec import CAST, COPY, SEPARABLE, WIDE, Instruction, Plan
from fastcore._ops.memory import is_unreadable, readable

TYPES = spec.OUTPUTS | {torch.bool: 9, torch.uint16: 10}  # gather::Type

_PLAN, _INSTRUCTION = Struct("28q"), Struct("5q")
_NARROW_FLOATS = (torch.float32, torch.float16, torch.bfloat16)
_LONGEST_AXIS, _FARTHEST = 2**22, 2**31  # coordinates are float32, and offsets within a channel are int32
_NO_OPERAND = (~0, 0)  # the first of the numbers
_ZEROS = (0, 0, 0)


class Tables(NamedTuple):
    plans: bytes
    instructions: bytes
    numbers: bytes
    tensors: list[Tensor]  # what the addresses point into, in the order of their use. They must outlive the call


def is_covered(plan: Plan, dtype: torch.dtype | None) -> bool:
    """Whether the compiled code gives the plan's result, in an output of that dtype or, for None, to a reduction."""
    source, (depth, height, width), (first, second, third) = plan.source, plan.window, plan.strides
    if source.dtype not in TYPES or (dtype is not None and dtype not in TYPES):
        return False
    lengths, steps = (source.shape[0], depth, height, width, *plan.size), (abs(first), abs(second), abs(third))
    reach = (depth - 1) * steps[0] + (height - 1) * steps[1] + (width - 1) * steps[2]
    if min(lengths) < 1 or max(lengths) >= _LONGEST_AXIS or max(reach, math.prod(plan.size), *steps) >= _FARTHEST:
        return False
    if plan.origin != _ZEROS and max(map(abs, plan.origin)) >= _LONGEST_AXIS:
        return False
    program = plan.source_program + _without_last_cast(plan.program, dtype)
    casts = [step.a for step in program if step.opcode == CAST]
    if casts and not TYPES.keys() >= set(casts):
        return False
    if source.dtype not in WIDE and dtype != torch.float64 and torch.float64 not in casts:
        return True
    if not spec.needs_float64(plan, dtype):
        return True
    # The plan computes in float64, so float32 will do only if there is nothing to compute or to keep.
    if source.dtype in WIDE:
        return not program and dtype is not None and (dtype in _NARROW_FLOATS or not spec.interpolates(plan))
    return len(casts) == len(program) and not spec.interpolates(plan)


def _without_last_cast(program: tuple[Instruction, ...], dtype: torch.dtype | None) -> tuple[Instruction, ...]:
    """The output's conversion makes a last cast to its dtype needless."""
    return program[:-1] if program and program[-1].opcode == CAST and program[-1].a == dtype else program


def _readable_source(source: Tensor) -> Tensor:
    """As `readable`, but a copy keeps the strides, since the plan is for those."""
    if not is_unreadable(source):
        return source
    extent = 1 + sum((size - 1) * stride for size, stride in zip(source.shape, source.stride(), strict=True))
    return source.detach().as_strided((extent,), (1,)).clone().as_strided(source.shape, source.stride())


def _as_signed(tensor: Tensor) -> Tensor:
    """The extension takes uint16 memory as int16."""
    return tensor.view(torch.int16) if tensor.dtype == torch.uint16 else tensor


def output_list(outs: Tensor | Sequence[Tensor]) -> list[Tensor]:
    """The outputs as the extension takes them."""
    return [_as_signed(outs)] if isinstance(outs, Tensor) else [_as_signed(out) for out in outs]


def tables(plans: Sequence[Plan], outs: Tensor | Sequence[Tensor] | None, labels: bool = False) -> Tables:
    """For covered plans, and outputs as `gather` takes them, or None for a reduction. `labels` are an argmax."""
    targets: list[tuple[int, torch.dtype | None]]
    if outs is None:
        targets = [(0, None)] * len(plans)
    elif isinstance(outs, Tensor):
        first, step, dtype = outs.data_ptr(), outs.nbytes // len(plans), outs.dtype
        targets = [(first + index * step, dtype) for index in range(len(plans))]
    else:
        targets = [(out.data_ptr(), out.dtype) for out in outs]
    writer = _Writer()
    rows = [writer.add_plan(plan, *target, labels) for plan, target in zip(plans, targets, strict=True)]
    return Tables(b"".join(rows), b"".join(writer.instructions), writer.numbers.tobytes(), writer.tensors)


class _Writer:
    def __init__(self) -> None:
        self.instructions: list[bytes] = []
        self.numbers = array("f", (0.0,))
        self.tensors: list[Tensor] = []

    def add_plan(self, plan: Plan, out: int, dtype: torch.dtype | None, labels: bool) -> bytes:
        """Adds what the plan's row points to, and returns the row."""
        source, mode = _readable_source(plan.source), plan.mode
        channels, first_number, first_instruction = source.shape[0], len(self.numbers), len(self.instructions)
        self.tensors.append(_as_signed(source))
        counts, displacement, before = _ZEROS, 0, plan.source_program if mode == SEPARABLE else ()
        if mode == SEPARABLE:
            counts = tuple(map(self._add_taps, plan.taps, plan.size))  # type: ignore[assignment]
        elif mode != COPY:
            if [steps.shape for steps in plan.steps] != [(3, size) for size in plan.size]:
                raise ValueError(f"steps must be three (3, size) arrays for {plan.size}; got {plan.steps}")
            self.numbers.frombytes(np.concatenate(plan.steps, None, dtype=np.float32).tobytes())
            if plan.displacement is not None:
                displacement = self._add_tensor(plan.displacement, plan, 3 * math.prod(plan.size))
        program = plan.program if labels else _without_last_cast(plan.program, dtype)
        for step in before + program:
            self._add_instruction(step, plan, channels)
        return _PLAN.pack(
            source.data_ptr() + plan.offset * source.itemsize,
            TYPES[source.dtype],
            channels,
            source.stride(0) if channels > 1 else 0,
            *plan.strides,
            *plan.window,
            out,
            0 if dtype is None else TYPES[dtype],
            *plan.size,
            mode,
            plan.padding,
            *(plan.origin if mode == COPY else _ZEROS),
            first_number,
            *counts,
            displacement,
            first_instruction,
            len(before),
            len(program),
        )

    def _add_taps(self, taps: spec.Taps | None, size: int) -> int:
        if taps is None:
            return 0
        indices, weights = taps
        shape = (size, 1) if weights is None else (size, max(weights.shape[-1], 1))
        if indices.shape != shape or (weights is not None and weights.shape != shape):
            raise ValueError(f"the taps' indices and weights must have the shape {shape}; got {taps}")
        self.numbers.frombytes(indices.astype(np.int32, copy=False).tobytes())
        if weights is None:
            return -1
        self.numbers.frombytes(weights.astype(np.float32, copy=False).tobytes())
        return shape[1]

    def _add_tensor(self, tensor: Tensor, plan: Plan, *counts: int) -> int:
        if tensor.numel() not in counts or tensor.device != plan.source.device:
            raise ValueError(
                f"a tensor in a plan must have {' or '.join(map(str, counts))} elements and be on "
                f"{plan.source.device}; got the shape {tuple(tensor.shape)} on {tensor.device}"
            )
        self.tensors.append(tensor := readable(tensor.float().contiguous()))
        return tensor.data_ptr()

    def _add_operand(self, value: Any, plan: Plan, channels: int) -> tuple[int, int]:
        at = ~len(self.numbers)
        if isinstance(value, np.ndarray):
            if value.size not in (1, channels):
                raise ValueError(f"an operand must have 1 value or {channels}, one for each channel; got {value.size}")
            self.numbers.fromlist(value.ravel().tolist())
            return at, value.size > 1
        if type(value) is not float and isinstance(value, Tensor):
            return self._add_tensor(value, plan, 1, channels), value.numel() > 1
        self.numbers.append(value)
        return at, 0

    def _add_instruction(self, step: Instruction, plan: Plan, channels: int) -> None:
        opcode, a, b, c = step
        if opcode == CAST:
            first = (0, TYPES[a])
        elif opcode == spec.ADD_BUFFER:
            voxels = math.prod(plan.size)
            first = (self._add_tensor(a, plan, voxels, channels * voxels), voxels if a.numel() > voxels else 0)
        elif opcode in (spec.FILL_BOX, spec.FILL_OUTSIDE_BOX):
            if len(a) != 3 or len(b) != 3:
                raise ValueError(f"a box's corners must have three indices each; got {a} and {b}")
            first = (~len(self.numbers), 0)
            self.numbers.extend((*a, *b))
            b = c
        elif opcode == spec.CLAMP:
            first = self._add_operand(-math.inf if a is None else a, plan, channels)
            b = math.inf if b is None else b
        elif spec.ADD <= opcode <= spec.KEEP_BELOW:
            first = self._add_operand(a, plan, channels)
        else:
            raise ValueError(f"the opcode must be one of those in fastcore._ops.gather.spec; got {opcode!r}")
        second = _NO_OPERAND if b is None else self._add_operand(b, plan, channels)
        self.instructions.append(_INSTRUCTION.pack(opcode, *first, *second))
