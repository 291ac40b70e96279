"""The gather kernel through NVRTC, which CuPy would use. It needs neither a GPU nor CuPy."""

import ctypes
import sys
import types
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch

from fastcore._backends.cuda import gather


@pytest.mark.parametrize("architecture", [80, 90])
def test_it_compiles_without_spills(architecture):
    (folder,) = pytest.importorskip("nvidia.cuda_nvrtc").__path__
    nvrtc = [ctypes.CDLL(str(next(Path(folder, "lib").glob(f"{n}.so.*")))) for n in ("libnvrtc-builtins", "libnvrtc")][
        1
    ]
    program, size = ctypes.c_void_p(), ctypes.c_size_t()
    assert nvrtc.nvrtcCreateProgram(ctypes.byref(program), gather.source().encode(), b"gather.cu", 0, None, None) == 0
    options = [b"--std=c++17", f"-arch=sm_{architecture}".encode(), b"--ptxas-options=-v"]
    status = nvrtc.nvrtcCompileProgram(program, len(options), (ctypes.c_char_p * len(options))(*options))
    nvrtc.nvrtcGetProgramLogSize(program, ctypes.byref(size))
    nvrtc.nvrtcGetProgramLog(program, log := ctypes.create_string_buffer(size.value))
    assert status == 0, log.value.decode()
    assert b" 0 bytes stack frame, 0 bytes spill stores" in log.value, log.value.decode()


def test_the_launch_passes_what_the_kernel_declares(monkeypatch):
    cupy = mock.MagicMock()
    monkeypatch.setitem(sys.modules, "cupy", cupy)
    monkeypatch.setattr(gather, "_kernel", gather._kernel.__wrapped__)
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda tensor: tensor)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda device: types.SimpleNamespace(cuda_stream=7))
    gather._launch(bytes(208), bytes(32), out := torch.empty(2, 3, 4, 5, 13, dtype=torch.int64))
    grid, block, arguments = cupy.RawKernel.return_value.call_args.args
    declared = gather.source().split("gather_batch(")[1].split(")")[0].split(",")
    assert [type(value) for value in arguments] == [np.uint64 if "*" in text else np.int32 for text in declared]
    assert (grid, block, arguments[1] - arguments[0], *arguments[2:]) == (
        (4,),
        (256,),
        208,
        out.data_ptr(),
        8,
        3,
        4,
        5,
        13,
        2,
    )
    assert cupy.cuda.Stream.from_external.call_args.args[0].__cuda_stream__() == (0, 7)
