"""The gather in kernels/_gather.cu, through CuPy: one launch for all plans, on torch's current stream.

CuPy has no interpreter. For CPU tensors, the extension runs the threads' own code in its place.
"""

from __future__ import annotations

import copy
import functools
import math
from collections.abc import Sequence
from importlib.resources import files
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fastcore._ops.gather import reference, spec
from fastcore._ops.gather.spec import Instruction, Plan, Taps
from fastcore._ops.gather.tables import Tables, is_covered, output_list, tables
from fastcore._ops.select import extension

KERNELS = ("gather_batch", "gather_with_taps", "gather_labels", "gather_summaries", "gather_totals")
OPTIONS = ("--std=c++17",)
THREADS = 256
_MOST_READS = 27  # of each voxel in one pass. Beyond that, a filter is cheaper one axis at a time
_RUN = 128  # the most voxels, or summaries, that one thread measures

bounding_box = reference.bounding_box  # which stores only masks, and computes nothing in float64


def source() -> str:
    names = ("_gather.h", "_gather_thread.h", "_gather.cu")
    return "".join(files("fastcore.kernels").joinpath(name).read_text() for name in names)


def gather(plans: Sequence[Plan], outs: Tensor | Sequence[Tensor]) -> None:
    _write(_with_few_taps(plans), outs, False)


def gather_labels(plan: Plan, out: Tensor) -> None:
    _write(_with_few_taps([plan]), [out], True)


def statistics(plans: Sequence[Plan], nonzero: bool) -> list[Tensor]:
    """Each thread summarizes a run of voxels, and each later launch merges runs of summaries."""
    plans, first = _with_few_taps(plans), plans[0].source
    channels, runs = max(len(plan.source) for plan in plans), -(-_most_voxels(plans) // _RUN)
    levels = math.ceil(math.log(runs, _RUN))
    fan_in = math.ceil(runs ** (1 / max(levels, 1)))
    packed, parts = tables(plans, None), fan_in**levels
    found = first.new_empty((len(plans), channels, parts, 5), dtype=torch.float64)
    if first.is_cpu:
        _extension().gather_summaries_as_gpu(packed, found, channels, parts, nonzero)
    else:
        arguments = (_address(found), np.int32(channels), np.int32(parts), np.int32(nonzero))
        _launch_plans("gather_summaries", plans, packed, channels * parts, *arguments)
    for _ in range(levels):
        found = _totals(found, fan_in)
    return [found[index, : len(plan.source), 0] for index, plan in enumerate(plans)]


def _totals(summaries: Tensor, fan_in: int) -> Tensor:
    totals = summaries.new_empty((*summaries.shape[:2], summaries.shape[2] // fan_in, 5))
    count = totals.numel() // 5
    if totals.is_cpu:
        _extension().gather_totals_as_gpu(summaries, totals, count, fan_in)
    else:
        arguments = (_address(summaries), _address(totals), np.int64(count), np.int32(fan_in))
        _launch("gather_totals", totals.device, -(-count // THREADS), *arguments)
    return totals


def _with_few_taps(plans: Sequence[Plan]) -> Sequence[Plan]:
    """Plans with the same results. Some axes of each wide filter have been applied, and stored in float32."""
    splits = {index: split for index, plan in enumerate(plans) if (split := _split(plan))}
    if not splits:
        return plans
    _write([first for first, _ in splits.values()], [rest.source for _, rest in splits.values()], False)
    return _with_few_taps([splits[index][1] if index in splits else plan for index, plan in enumerate(plans)])


def _split(plan: Plan) -> tuple[Plan, Plan] | None:
    """A plan for one axis, and one for the others that reads its result; or None if one pass is cheaper."""
    if plan.mode != spec.SEPARABLE:
        return None
    counts = [1 if taps is None else taps.indices.shape[1] for taps in plan.taps]
    wide, voxels = [axis for axis in range(3) if counts[axis] > 1], math.prod(plan.size)
    if len(wide) < 2 or voxels * math.prod(counts) <= _MOST_READS * max(voxels, math.prod(plan.window)):
        return None
    chosen = min(wide, key=lambda axis: (plan.size[axis] / plan.window[axis], -counts[axis]))
    first = copy.copy(plan)
    first.taps = tuple(taps if axis == chosen else None for axis, taps in enumerate(plan.taps))
    first.size, first.program = (*plan.window[:chosen], plan.size[chosen], *plan.window[chosen + 1 :]), ()
    if not is_covered(first, torch.float32):
        return None
    rest = Plan(plan.source.new_empty((len(plan.source), *first.size), dtype=torch.float32))
    rest.mode, rest.size, rest.program = spec.SEPARABLE, plan.size, plan.program
    rest.taps = (*plan.taps[:chosen], None, *plan.taps[chosen + 1 :])
    return first, rest


def _write(plans: Sequence[Plan], outs: Tensor | Sequence[Tensor], labels: bool) -> None:
    packed = tables(plans, outs, labels)
    if plans[0].source.is_cpu:
        _extension().gather_as_gpu(packed, output_list(outs), labels)
    else:
        storing = "gather_with_taps" if any(plan.mode == spec.SEPARABLE for plan in plans) else "gather_batch"
        _launch_plans("gather_labels" if labels else storing, plans, packed, _most_voxels(plans))


def _most_voxels(plans: Sequence[Plan]) -> int:
    return max(math.prod(plan.size) for plan in plans)


def _extension() -> Any:
    if not (native := extension()):
        raise RuntimeError("only the C++ extension can run the gather kernel on CPU tensors")
    return native


def _address(tensor: Tensor, offset: int = 0) -> np.uint64:
    return np.uint64(tensor.data_ptr() + offset)


def _launch_plans(name: str, plans: Sequence[Plan], packed: Tables, threads_each: int, *more: np.generic) -> None:
    joined, device = bytearray(packed.plans + packed.instructions + packed.numbers), plans[0].source.device
    uploaded = torch.frombuffer(joined, dtype=torch.uint8).pin_memory().to(device, non_blocking=True)
    starts = (0, len(packed.plans), len(packed.plans) + len(packed.instructions))
    blocks_each = -(-threads_each // THREADS)
    addresses = [_address(uploaded, start) for start in starts]
    _launch(name, device, len(plans) * blocks_each, *addresses, np.int32(blocks_each), *more)


def _launch(name: str, device: torch.device, blocks: int, *arguments: np.generic) -> None:
    import cupy

    with cupy.cuda.Device(device.index), cupy.cuda.Stream.from_external(_Stream(device)):
        _kernel(name)((blocks,), (THREADS,), arguments)


class _Stream:
    """torch's current stream, in the protocol that CuPy takes."""

    def __init__(self, device: torch.device) -> None:
        self.handle = torch.cuda.current_stream(device).cuda_stream

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self.handle


@functools.cache
def _kernel(name: str) -> Any:
    import cupy

    return cupy.RawKernel(source(), name, options=OPTIONS)


def self_check(device: torch.device) -> None:
    image = torch.arange(2 * 210, dtype=torch.float32, device=device).sin().view(2, 5, 6, 7)
    plans = [Plan(image), Plan(image), Plan((image * 9).long()), Plan(image)]
    plans[0].program = (
        Instruction(spec.MULTIPLY, np.array([2.0, 3])),
        Instruction(spec.CLAMP, 0.0, image[:, 0, 0, 1].abs()),
        Instruction(spec.POWER, 1.5),
        Instruction(spec.ADD_BUFFER, image),
        Instruction(spec.FILL_BOX, (1, 1, 1), (3, 4, 5), 1.0),
    )
    plans[1].mode, plans[1].padding = spec.LINEAR, spec.REFLECTION
    plans[1].steps = tuple(np.outer(np.eye(3)[axis] + 0.21, range(size)) for axis, size in enumerate((5, 6, 7)))
    plans[1].displacement = image[:1].repeat(3, 1, 1, 1)
    plans[2].origin, plans[2].size = (1, -2, 0), (3, 9, 8)
    taps = [Taps(np.arange(4 * size).reshape(-1, 4) % size, np.full((size, 4), 0.2)) for size in (5, 6, 7)]
    plans[3].mode, plans[3].taps, plans[3].source_program = spec.SEPARABLE, tuple(taps), (Instruction(spec.ADD, 1.0),)
    expected = _results(plans, reference.gather, reference.gather_labels, reference.statistics)
    torch.testing.assert_close(_results(plans, gather, gather_labels, statistics), expected, rtol=0, atol=1e-4)


def _results(plans: list[Plan], store: Any, label: Any, measure: Any) -> list[Tensor]:
    """What each kernel makes of the plans, of which the last is separable."""
    outs, whole = [plan.source.new_empty((2, *plan.size)) for plan in plans], Plan(plans[0].source)
    store(plans[:-1], outs[:-1])
    store(plans[-1:], outs[-1:])
    label(whole, labels := torch.empty_like(whole.source[:1]))
    return [*outs, labels, *measure([whole], True)]
