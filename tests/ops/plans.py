"""Random plans for the gather's tests."""

import itertools

import numpy as np
import torch

from fastcore._ops.gather import gather, spec
from fastcore._ops.gather.spec import Instruction, Plan, Taps
from tests.faults.memory import Layout

NARROW = [torch.float32, torch.int16, torch.uint8, torch.float16, torch.bfloat16, torch.int8, torch.bool, torch.uint16]
WIDE = [torch.float64, torch.int32, torch.int64]
ORDERS = [(0, 1, 2, 3), (0, 3, 2, 1)] * 8 + list(itertools.permutations(range(4)))
ARITHMETIC = [spec.ADD, spec.SUBTRACT, spec.MULTIPLY, spec.DIVIDE]
ELEMENTWISE = [*ARITHMETIC, spec.CLAMP, spec.NORMALIZE_NONZERO, spec.KEEP_ABOVE, spec.KEEP_BELOW, spec.CAST]
POSITIONAL = [spec.ADD_BUFFER, spec.FILL_BOX, spec.FILL_OUTSIDE_BOX]


def one_of(rng, items):
    return items[rng.integers(len(items))]


def lengths(rng, flat):
    """Mostly short. One axis may be long enough to be cut into blocks."""
    shape = [int(one_of(rng, [1, 2, 3, 5, 8, 9, 16, 21])) for _ in range(3)]
    shape[rng.integers(3)] = int(one_of(rng, [4, 17, 33, 64, 70, 150, 300]))
    return (1, *shape[1:]) if flat else tuple(shape)


def values(rng, shape, dtype, finite=True):
    """A quarter are 0. Those of a wide dtype do not fit float32."""
    drawn = torch.from_numpy(rng.uniform(-100 * dtype.is_signed, 100, shape) * (rng.random(shape) > 0.25))
    if dtype in (torch.int32, torch.int64):
        return (drawn * 2e7).to(dtype)
    if dtype.is_floating_point and not finite:
        drawn.view(-1)[rng.integers(drawn.numel(), size=3)] = torch.tensor([torch.nan, torch.inf, -torch.inf]).double()
    return drawn.to(dtype)


def window(rng, dtype, device="cpu", finite=True, shape=None):
    """A copy of a window that is cropped and flipped, on a 2-D or 3-D source in any layout."""
    flat = shape is None and rng.random() < 0.3
    shape = shape or (int(rng.integers(1, 4)), *lengths(rng, flat)[flat:])
    layout = Layout(one_of(rng, ORDERS), tuple(int(one_of(rng, [0] * 7 + [1])) for _ in range(4)), int(rng.integers(2)))
    plan = Plan(layout(values(rng, shape, dtype, finite)).to(device))
    sizes, strides = list(plan.window), list(plan.strides)
    for axis in range(3):
        if rng.random() < 0.3:
            cut = int(rng.integers(sizes[axis] // 3 + 1))
            plan.offset, sizes[axis] = plan.offset + cut * strides[axis], sizes[axis] - cut
        if rng.random() < 0.3:
            plan.offset, strides[axis] = plan.offset + (sizes[axis] - 1) * strides[axis], -strides[axis]
    plan.window = plan.size = tuple(sizes)
    plan.strides = tuple(strides)
    return plan


def pad(rng, plan):
    if rng.random() < 0.5:
        plan.origin = tuple(int(rng.integers(-4, 2 + length // 2)) * (rng.random() < 0.7) for length in plan.window)
        plan.size = tuple(max(1, length + int(rng.integers(-3, 9))) for length in plan.window)
    return plan


def taps(rng, length, size, weighted):
    """Those of a filter or a resizing, or with no order at all."""
    count = int(one_of(rng, [1, 2, 2, 3, 5, 17])) if weighted else 1
    centres = np.arange(size) * length // size
    indices = centres[:: one_of(rng, [1, 1, 1, -1]), None] + np.arange(count) - count // 2
    if rng.random() < 0.15:
        indices = rng.integers(length, size=indices.shape)
    weights = rng.uniform(0.1, 1, indices.shape) / count * (indices >= 0) * (indices < length)
    weights *= rng.random(indices.shape) > 0.1
    return Taps(indices.clip(0, length - 1).astype(np.int32), weights.astype(np.float32) if weighted else None)


def separable(rng, plan, weighted=True):
    sizes = [max(1, int(length * one_of(rng, [1, 1, 0.15, 0.55, 0.9, 1.9]))) for length in plan.window]
    plan.taps = tuple(
        taps(rng, length, size, weighted and rng.random() < 0.85) if size != length or rng.random() < 0.7 else None
        for length, size in zip(plan.window, sizes, strict=True)
    )
    plan.mode, plan.size = spec.SEPARABLE, tuple(sizes)
    return plan


def warp(rng, plan, mode):
    """Its coordinates are odd multiples of 1/128, so float32 holds them, and none is whole or a tie."""
    flat = plan.source.dim() == 3
    plan.mode, plan.padding, plan.size = mode, int(rng.integers(3)), lengths(rng, flat)
    matrix = np.diag(np.array(plan.window) / plan.size * rng.uniform(0.5, 1.5, 3)) + rng.uniform(-0.05, 0.05, (3, 3))
    moving = np.array([not flat, 1, 1])[:, None]
    steps = [np.round(np.outer(matrix[:, axis], range(size)) * 64) / 64 for axis, size in enumerate(plan.size)]
    steps[0] += rng.integers(-100, 60, (3, 1)) / 64 + 1 / 128
    plan.steps = tuple(along * moving for along in steps)
    if rng.random() < 0.3:
        shifts = rng.integers(-64, 64, (3, *plan.size)) / 64 * moving[..., None, None]
        plan.displacement = torch.from_numpy(shifts).float().to(plan.source.device)
    return plan


def operand(rng, plan):
    numbers = rng.uniform(0.5, 3, len(plan.source)) * one_of(rng, [1, -1])
    tensor = torch.from_numpy(numbers).float().to(plan.source.device)
    return one_of(rng, [float(numbers[0]), numbers, tensor, tensor[0]])


def instruction(rng, plan, opcode):
    a, b = operand(rng, plan), operand(rng, plan)
    if opcode == spec.CAST:
        return Instruction(opcode, one_of(rng, [*NARROW, torch.int32, torch.int64]))
    if opcode == spec.ADD_BUFFER:
        return Instruction(opcode, values(rng, (len(plan.source), *plan.size), torch.float32).to(plan.source.device))
    if opcode in (spec.FILL_BOX, spec.FILL_OUTSIDE_BOX):
        start = tuple(int(rng.integers(-1, size // 2 + 1)) for size in plan.size)
        stop = tuple(int(rng.integers(size // 2, size + 2)) for size in plan.size)
        return Instruction(opcode, start, stop, a)
    if opcode == spec.CLAMP:
        return Instruction(opcode, one_of(rng, [a, None]), one_of(rng, [b, None, 50.0]))
    return Instruction(opcode, a) if opcode in ARITHMETIC else Instruction(opcode, a, b)


def program(rng, plan, opcodes):
    return tuple(instruction(rng, plan, one_of(rng, opcodes)) for _ in range(rng.integers(5)))


def exact(rng, dtype, device="cpu", finite=True):
    """A plan that blends no voxels."""
    plan, kind = window(rng, dtype, device, finite), rng.integers(4)
    return pad(rng, plan) if kind < 2 else separable(rng, plan, False) if kind == 2 else warp(rng, plan, spec.NEAREST)


def result(backend, plan, dtype=torch.float32):
    out = plan.source.new_full((len(plan.source), *plan.size), 77, dtype=dtype)
    gather(backend, [plan], [out])
    return out
