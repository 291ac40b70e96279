"""The gather in kernels/_gather.cu, through CuPy: one launch for all plans, on torch's current stream."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from importlib.resources import files
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fastcore._ops.gather import reference, spec
from fastcore._ops.gather.spec import Instruction, Plan
from fastcore._ops.gather.tables import Tables, output_list, tables
from fastcore._ops.select import extension

KERNEL, OPTIONS = "gather_batch", ("--std=c++17",)
THREADS = 256

# These are plain torch ops on a GPU.
statistics, bounding_box, gather_labels = reference.statistics, reference.bounding_box, reference.gather_labels


def source() -> str:
    return "".join(files("fastcore.kernels").joinpath(f"_gather.{suffix}").read_text() for suffix in ("h", "cu"))


def gather(plans: Sequence[Plan], outs: Tensor | Sequence[Tensor]) -> None:
    if any(plan.mode == spec.SEPARABLE for plan in plans):  # a pass for each axis beats a thread for each voxel
        pairs = list(zip(plans, outs, strict=True))
        for plan, out in pairs:
            if plan.mode == spec.SEPARABLE:
                reference.write(plan, out)
        if rest := [(plan, out) for plan, out in pairs if plan.mode != spec.SEPARABLE]:
            gather([plan for plan, _ in rest], [out for _, out in rest])
    elif not plans[0].source.is_cpu:
        _launch(tables(plans, outs), [math.prod(plan.size) for plan in plans], plans[0].source.device)
    elif native := extension():
        # CuPy has no interpreter. The extension runs the kernel's own per-voxel code in its place.
        native.gather_as_gpu(tables(plans, outs), output_list(outs))
    else:
        raise RuntimeError("only the C++ extension can run the gather kernel on CPU tensors")


def _launch(packed: Tables, voxels: Sequence[int], device: torch.device) -> None:
    import cupy

    joined = bytearray(packed.plans + packed.instructions + packed.numbers)
    uploaded = torch.frombuffer(joined, dtype=torch.uint8).pin_memory().to(device, non_blocking=True)
    starts = (0, len(packed.plans), len(packed.plans) + len(packed.instructions))
    blocks_each = -(-max(voxels) // THREADS)
    arguments = (*(np.uint64(uploaded.data_ptr() + start) for start in starts), np.int32(blocks_each))
    with cupy.cuda.Device(device.index), cupy.cuda.Stream.from_external(_Stream(device)):
        _kernel()((len(voxels) * blocks_each,), (THREADS,), arguments)


class _Stream:
    """torch's current stream, in the protocol that CuPy takes."""

    def __init__(self, device: torch.device) -> None:
        self.handle = torch.cuda.current_stream(device).cuda_stream

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self.handle


@functools.cache
def _kernel() -> Any:
    import cupy

    return cupy.RawKernel(source(), KERNEL, options=OPTIONS)


def self_check(device: torch.device) -> None:
    image = torch.arange(2 * 210, dtype=torch.float32, device=device).sin().view(2, 5, 6, 7)
    plans = [Plan(image), Plan(image), Plan((image * 9).long())]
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
    results = [[plan.source.new_empty((2, *plan.size)) for plan in plans] for _ in range(2)]
    gather(plans, results[0])
    reference.gather(plans, results[1])
    torch.testing.assert_close(*results, rtol=0, atol=1e-4)
