"""Triton and NVRTC, set up to compile for a GPU that is not there."""

from __future__ import annotations

import ctypes
import importlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import triton
from triton.backends.compiler import GPUTarget

from fastcore._ops.gather import cuda as gather


class Binary(NamedTuple):
    kernel: str
    ptx: str
    cubin: bytes


class _Driver:
    """A mock of Triton's GPU driver, with only what compiling needs."""

    def __init__(self, architecture: int) -> None:
        self.architecture = architecture

    def get_current_device(self) -> int:
        return self.architecture  # Triton keeps one target and one cache for each device

    def get_current_stream(self, device: int) -> int:
        return 0

    def get_current_target(self) -> GPUTarget:
        return GPUTarget("cuda", self.architecture, 32)


def launched_by(call: Callable[[], object], architecture: int) -> list[Binary]:
    """The Triton kernels that `call` launches. They are compiled, and not run."""
    binaries, run = [], triton.JITFunction.run

    def compile_only(self: Any, *args: Any, warmup: bool, **options: Any) -> None:
        kernel = run(self, *args, warmup=True, **options)
        binaries.append(Binary(kernel.name, kernel.asm["ptx"], kernel.asm["cubin"]))

    triton.runtime.driver.set_active(_Driver(architecture))
    with mock.patch.object(triton.JITFunction, "run", compile_only):
        call()
    return binaries


def gather_kernel(architecture: int) -> Binary:
    """Compile the gather kernel with NVRTC, as CuPy would. CuPy itself is not needed."""
    nvrtc, program = _nvrtc(), ctypes.c_void_p()

    def output(name: str) -> bytes:
        size = ctypes.c_size_t()
        getattr(nvrtc, f"nvrtcGet{name}Size")(program, ctypes.byref(size))
        getattr(nvrtc, f"nvrtcGet{name}")(program, contents := ctypes.create_string_buffer(size.value))
        return contents.raw

    options = [option.encode() for option in (*gather.OPTIONS, "-ftz=true", f"-arch=sm_{architecture}")]
    nvrtc.nvrtcCreateProgram(ctypes.byref(program), gather.source().encode(), b"gather.cu", 0, None, None)
    if nvrtc.nvrtcCompileProgram(program, len(options), (ctypes.c_char_p * len(options))(*options)):
        raise RuntimeError(f"NVRTC cannot compile the gather:\n{output('ProgramLog').decode()}")
    return Binary(gather.KERNEL, output("PTX").decode(), output("CUBIN"))


def _nvrtc() -> ctypes.CDLL:
    # CUDA 12's wheel and CUDA 13's use different folders.
    for folder in importlib.import_module("nvidia").__path__:
        for library in Path(folder).glob("*/lib/libnvrtc.so.*"):
            ctypes.CDLL(str(next(library.parent.glob("libnvrtc-builtins.so.*"))))  # NVRTC would not find it
            return ctypes.CDLL(str(library))
    raise ImportError("NVRTC is not installed; install nvidia-cuda-nvrtc-cu12, which is in the dev extra")
