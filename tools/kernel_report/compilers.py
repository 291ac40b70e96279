"""Triton and NVRTC, set up to compile for a GPU that is not there."""

from __future__ import annotations

import ctypes
import importlib
from collections.abc import Callable, Container
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget

from fastcore._ops.gather import cuda as gather


class Binary(NamedTuple):
    kernel: str
    ptx: str
    cubin: bytes


class _Driver:
    """A mock of Triton's GPU driver, with only what compiling needs."""

    def __init__(self, target: GPUTarget) -> None:
        self.target = target

    def get_current_device(self) -> int | str:
        return self.target.arch  # Triton keeps one target and one cache for each device

    def get_current_stream(self, device: int) -> int:
        return 0

    def get_current_target(self) -> GPUTarget:
        return self.target


def launched_by(call: Callable[[], object], architecture: int) -> list[Binary]:
    """The Triton kernels that `call` launches. They are compiled, and not run."""
    compiled = _compile(call, GPUTarget("cuda", architecture, 32), ())
    return [Binary(kernel.name, kernel.asm["ptx"], kernel.asm["cubin"]) for kernel in compiled]


def launched_on_rocm(call: Callable[[], object], architecture: str, skipped: Container[str]) -> dict[str, str]:
    """The assembly of each Triton kernel that `call` launches on one of AMD's GPUs, unless its name is `skipped`."""
    with mock.patch.object(torch.version, "hip", "7"):
        compiled = _compile(call, GPUTarget("hip", architecture, 64), skipped)
    return {kernel.name: kernel.asm["amdgcn"] for kernel in compiled}


def _compile(call: Callable[[], object], target: GPUTarget, skipped: Container[str]) -> list[Any]:
    kernels, run = [], triton.JITFunction.run

    def compile_only(self: Any, *args: Any, warmup: bool, **options: Any) -> None:
        if self.fn.__name__ not in skipped:
            kernels.append(run(self, *args, warmup=True, **options))

    triton.runtime.driver.set_active(_Driver(target))
    with mock.patch.object(triton.JITFunction, "run", compile_only):
        call()
    return kernels


def gather_kernels(architecture: int) -> list[Binary]:
    """Compile the gather's kernels with NVRTC, as CuPy would. CuPy itself is not needed."""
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
    entries = {entry.partition("(")[0]: entry for entry in output("PTX").decode().split(".entry ")}
    return [Binary(kernel, entries[kernel], output("CUBIN")) for kernel in gather.KERNELS]


def _nvrtc() -> ctypes.CDLL:
    # CUDA 12's wheel and CUDA 13's use different folders.
    for folder in importlib.import_module("nvidia").__path__:
        for library in Path(folder).glob("*/lib/libnvrtc.so.*"):
            ctypes.CDLL(str(next(library.parent.glob("libnvrtc-builtins.so.*"))))  # NVRTC would not find it
            return ctypes.CDLL(str(library))
    raise ImportError("NVRTC is not installed; install nvidia-cuda-nvrtc-cu12, which is in the dev extra")
