"""CuPy's raw kernels, devices and streams. CuPy has CUDA's runtime linked into it, so preloading cannot reach it.

A kernel's source is compiled for the host, and called once for each thread. That suits only a kernel whose threads
share nothing.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import os
import threading
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch

from tools.cuda_standin import KERNELS_VARIABLE, launches
from tools.cuda_standin.build import shared_library

BEFORE_KERNEL = """
#include <utility>
#define __global__
static thread_local struct { unsigned x; } blockIdx, blockDim, threadIdx;
"""

AFTER_KERNEL = """
template <class... Arguments, std::size_t... index>
void call(void (*kernel)(Arguments...), void** values, std::index_sequence<index...>) {
  kernel(*static_cast<Arguments*>(values[index])...);
}
template <class... Arguments>
void call(void (*kernel)(Arguments...), void** values) {
  call(kernel, values, std::index_sequence_for<Arguments...>());
}
template <class... Arguments>
const int* sizes_of(void (*)(Arguments...)) {
  static const int sizes[] = {sizeof(Arguments)..., 0};
  return sizes;
}
extern "C" int argument_size(int index) { return sizes_of(KERNEL)[index]; }
extern "C" void run_grid(unsigned blocks, unsigned threads, void** values) {
  blockDim.x = threads;
  for (blockIdx.x = 0; blockIdx.x < blocks; ++blockIdx.x) {
    for (threadIdx.x = 0; threadIdx.x < threads; ++threadIdx.x) call(KERNEL, values);
  }
}
"""

_current = threading.local()


@contextlib.contextmanager
def external_stream(stream: Any) -> Iterator[None]:
    before, (_, _current.stream) = getattr(_current, "stream", 0), stream.__cuda_stream__()
    try:
        yield
    finally:
        _current.stream = before


class RawKernel:
    def __init__(self, code: str, name: str, options: Sequence[str] = ()) -> None:
        self.name, self.host = name, None
        if os.environ[KERNELS_VARIABLE] == "run":
            from cupy.cuda.compiler import _NVRTCProgram  # its public callers ask the runtime for the device

            # NVRTC's cache is in the real driver.
            _NVRTCProgram(code, name, method="cubin").compile((*options, "-ftz=true", "-arch=sm_90", "--no-cache"))
        if os.environ[KERNELS_VARIABLE] != "skip":
            flags = ["-O2", "-ffp-contract=off", f"-DKERNEL={name}"]
            self.host = ctypes.CDLL(
                str(shared_library("kernel.so", [], flags, text=BEFORE_KERNEL + code + AFTER_KERNEL))
            )

    def __call__(self, grid: tuple[int], block: tuple[int], arguments: Sequence[np.generic]) -> None:
        (blocks,), (threads,), stream = grid, block, getattr(_current, "stream", 0)
        if not (0 < blocks < 2**31 and 0 < threads <= 1024):
            raise ValueError(f"{self.name} cannot be launched with {blocks} blocks of {threads} threads")
        launches.count(stream)
        if self.host is None:
            return
        values = [np.array(argument) for argument in arguments]
        for index, size in enumerate([*(value.nbytes for value in values), 0]):
            if size != self.host.argument_size(index):
                raise TypeError(
                    f"{self.name}'s argument {index} takes {self.host.argument_size(index)} bytes, not {size}"
                )
        launches.enqueue(stream, functools.partial(_run_grid, self.host, blocks, threads, values))


def _run_grid(host: ctypes.CDLL, blocks: int, threads: int, values: list[np.ndarray]) -> None:
    host.run_grid(blocks, threads, (ctypes.c_void_p * len(values))(*(value.ctypes.data for value in values)))


def install(cupy: Any) -> None:
    cupy.RawKernel, cupy.cuda.Device = RawKernel, torch.cuda.device
    cupy.cuda.Stream.from_external = staticmethod(external_stream)
