"""The gather in kernels/_gather.cu, through CuPy: one launch for one key of a batch, on torch's current stream."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from importlib.resources import files
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fastcore._ops.gather import reference
from fastcore._ops.gather.spec import ADD, FILL_BOX, LINEAR, MULTIPLY, OUTPUTS, REFLECTION, Instruction, Plan
from fastcore._ops.gather.tables import tables
from fastcore._ops.select import extension

KERNEL, OPTIONS = "gather_batch", ("--std=c++17",)
THREADS = 256


def source() -> str:
    return "".join(files("fastcore.kernels").joinpath(f"_gather.{suffix}").read_text() for suffix in ("h", "cu"))


def gather(plans: Sequence[Plan], out: Tensor) -> None:
    rows, numbers = tables(plans, out.shape[1])
    if not out.is_cpu:
        _launch(rows, numbers, out)
    elif native := extension():
        # CuPy has no interpreter. The extension runs the kernel's own per-voxel code in its place.
        native.gather([plan.source for plan in plans], rows, numbers, out, True, 1)
    else:
        raise RuntimeError("only the C++ extension can run the gather kernel on CPU tensors")


def _launch(rows: bytes, numbers: bytes, out: Tensor) -> None:
    import cupy

    both = torch.frombuffer(bytearray(rows + numbers), dtype=torch.uint8).pin_memory().to(out.device, non_blocking=True)
    blocks_each = max(-(-out[0, 0].numel() // THREADS), 1)  # a grid may not be empty
    addresses = map(np.uint64, (both.data_ptr(), both.data_ptr() + len(rows), out.data_ptr()))
    arguments = (*addresses, *map(np.int32, (OUTPUTS[out.dtype], *out.shape[1:], blocks_each)))
    with cupy.cuda.Device(out.device.index), cupy.cuda.Stream.from_external(_Stream(out.device)):
        _kernel()((len(out) * blocks_each,), (THREADS,), arguments)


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
    plans = [Plan(torch.arange(2 * 210, dtype=torch.float32, device=device).sin().view(2, 5, 6, 7)) for _ in range(2)]
    plans[0].program = (
        Instruction(MULTIPLY, np.array([2.0, 3])),
        Instruction(ADD, 1.0),
        Instruction(FILL_BOX, (1, 1, 1), (3, 4, 5), 1.0),
    )
    plans[1].mode, plans[1].padding = LINEAR, REFLECTION
    plans[1].steps = tuple(np.outer(np.eye(3)[axis] + 0.21, range(size)) for axis, size in enumerate((5, 6, 7)))
    results = [plans[0].source.new_empty((2, 2, 5, 6, 7)) for _ in range(2)]
    gather(plans, results[0])
    reference.gather(plans, results[1])
    torch.testing.assert_close(*results, rtol=0, atol=1e-4)
