"""Works out the results of Triton's launches in its interpreter.

It hooks the launcher, below Triton's choice of a kernel, and so sees direct launches of a compiled kernel too. The
arguments must be what that kernel was compiled for: on a GPU, a wrong type or alignment would go unnoticed.
"""

from __future__ import annotations

import dataclasses
import itertools
import os
import threading
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl
from triton.backends.nvidia import driver
from triton.language import core  # noqa: F401 (the interpreter adapts the modules that it finds among these names)
from triton.runtime import interpreter
from triton.runtime.jit import mangle_type

from tools.cuda_standin import KERNELS_VARIABLE, launches, traffic

LAUNCH_OPTIONS = 8  # the launcher's arguments between the function and the kernel's own

# The interpreter swaps its own functions into `triton.language`, where the compiler or another launch would find them.
_language = threading.RLock()


def argument(source: Any, path: tuple[int, ...], kind: Any, value: Any) -> Any:
    """What the kernel sees of one argument. `path` is its position, and then its position in each tuple."""
    parameter = source.fn.params[path[0]]
    name = f"{source.name}'s argument {parameter.name}"
    if isinstance(kind, tuple):
        pairs = enumerate(zip(kind, value, strict=True))
        return interpreter._tuple_create(kind, [argument(source, (*path, i), *pair) for i, pair in pairs])
    if kind == "constexpr":
        constant = source.constants[path]
        if parameter.is_constexpr:
            return constant
        if value is not constant and (isinstance(value, torch.Tensor) or value != constant):
            raise ValueError(f"{name} is {value}, but the kernel was compiled for {constant}")
        return interpreter._implicit_cvt(constant)
    if kind.startswith("*"):
        if isinstance(value, torch.Tensor) and mangle_type(value) != kind:
            raise ValueError(f"{name} is {mangle_type(value)}, but the kernel was compiled for {kind}")
        value = value.data_ptr() if hasattr(value, "data_ptr") else value or 0
        launches.check_address(value, torch.cuda.current_device(), name)
    for attribute, divisor in source.attrs.get(path, ()):
        if attribute == "tt.divisibility" and value % divisor:
            raise ValueError(f"{name} is {value}, but the kernel was compiled for a multiple of {divisor}")
    dtype = tl.str_to_ty(kind, None)
    return tl.tensor(interpreter.TensorHandle(np.array([value], interpreter._get_np_dtype(dtype)), dtype), dtype)


def interpret(kernel: Any, grid: tuple[int, ...], arguments: list[Any]) -> None:
    builder = interpreter.interpreter_builder
    with _language, np.errstate(all="ignore"):
        swapped = interpreter._patch_lang(interpret)
        swapped.set_attr(triton.JITFunction, "__call__", call_interpreted)
        try:
            builder.set_grid_dim(*grid)
            # A GPU runs programs in any order, and the tests without one run them from first to last.
            for program in itertools.product(*(reversed(range(size)) for size in grid)):
                builder.set_grid_idx(*program)
                kernel(*arguments)
        finally:
            swapped.restore()
            traffic.end_kernel()


def call_interpreted(function: Any, *args: Any, **kwargs: Any) -> Any:
    rewritten = interpreter.InterpretedFunction.rewritten_fn.get(function.fn)
    return (rewritten or interpreter.InterpretedFunction(function.fn).rewrite())(*args, **kwargs)


def with_results(source: Any, launch: Callable[..., object]) -> Callable[..., None]:
    def launch_and_interpret(x: int, y: int, z: int, stream: int, function: int, *rest: Any) -> None:
        launch(x, y, z, stream, function, *rest)
        pairs = enumerate(zip(source.signature.values(), rest[LAUNCH_OPTIONS:], strict=True))
        arguments = [argument(source, (index,), *pair) for index, pair in pairs]
        launches.enqueue(stream, lambda: interpret(source.fn, (x, y, z), arguments))

    return launch_and_interpret


class UncompiledKernel(triton.compiler.CompiledKernel):
    """Takes the place of the compiler's result, and of the launcher that Triton would build for it."""

    def __init__(self, source: Any, target: Any = None, options: Any = None) -> None:
        self.src, self.name, self.packed_metadata = source, source.name, ()
        scratch = {f"{kind}_scratch_{field}": 0 for kind in ("global", "profile") for field in ("size", "align")}
        self.metadata = SimpleNamespace(**options, **scratch, name=self.name, shared=0)
        self.module = self.function = 1
        device = torch.cuda.current_device()

        def launch(x: int, y: int, z: int, stream: int, *_: object) -> None:
            if torch.cuda.current_device() != device:
                raise RuntimeError(f"{self.name} was loaded on cuda:{device}, which is not the current device")
            launches.count(stream)

        self._run = object.__new__(driver.CudaLauncher)
        vars(self._run).update(vars(self.metadata), launch=with_results(source, launch))


def install(_: object) -> None:
    if os.environ.get("TRITON_INTERPRET") == "1":  # a test's child process that sends CPU tensors to the interpreter
        return
    build_launcher, compile_kernel = driver.CudaLauncher.__init__, triton.compiler.compile

    def build_interpreting_launcher(launcher: Any, source: Any, metadata: Any) -> None:
        build_launcher(launcher, source, metadata)
        launcher.launch = with_results(source, launcher.launch)

    def compile_alone(*args: Any, **kwargs: Any) -> Any:
        with _language:
            return compile_kernel(*args, **kwargs)

    driver.CudaLauncher.__init__ = build_interpreting_launcher
    triton.compiler.compile = UncompiledKernel if os.environ[KERNELS_VARIABLE] == "interpret" else compile_alone
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)  # its answer is dropped anyway
    # A GPU's `minimum` and `maximum` pass over a NaN. This version of the interpreter's would return it.
    builder.create_minnumf = lambda left, right: builder.binary_op(left, right, np.fmin)
    builder.create_maxnumf = lambda left, right: builder.binary_op(left, right, np.fmax)
    load, store = builder.create_masked_load, builder.create_masked_store

    def counted_load(pointers: Any, mask: Any, *rest: Any) -> Any:
        _touch("load", pointers, mask)
        return load(pointers, mask, *rest)

    def counted_store(pointers: Any, value: Any, mask: Any, *rest: Any) -> Any:
        _touch("store", pointers, mask)
        return store(pointers, value, mask, *rest)

    builder.create_masked_load, builder.create_masked_store = counted_load, counted_store


def _touch(access: str, pointers: Any, mask: Any) -> None:
    traffic.touch(access, pointers.data, mask.data, max(pointers.get_element_ty().primitive_bitwidth // 8, 1))
