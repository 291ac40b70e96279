"""The private parts of Triton and torch that a direct launch of a compiled kernel needs."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
import triton
from triton import knobs
from triton.compiler import make_backend

# The releases whose launcher is known to take the arguments that `run_compiled` gives it.
_IS_KNOWN_RELEASE = (3, 6) <= tuple(map(int, triton.__version__.split(".")[:2])) <= (3, 9)


def current_device() -> int:
    return triton.runtime.driver.active.get_current_device()


def current_stream(device: int) -> int:
    return torch._C._cuda_getCurrentRawStream(device)


@functools.cache
def specializer(device: int) -> Callable[[tuple[Any, ...]], Any]:
    """A function from a kernel's arguments to all that Triton could compile into it, for the current device.

    That is each argument's type, whether an integer is 1, and whether it or an address is a multiple of 16.
    """
    from triton._C.libtriton import native_specialize_impl

    backend = make_backend(triton.runtime.driver.active.get_current_target())
    return lambda arguments: native_specialize_impl(backend, arguments, False, True, True)


def can_launch_directly() -> bool:
    """False on an unknown release of Triton, and while a profiler such as Proton wants to hear of each launch."""
    enter, leave = knobs.runtime.launch_enter_hook, knobs.runtime.launch_exit_hook
    return _IS_KNOWN_RELEASE and not (getattr(enter, "calls", enter) or getattr(leave, "calls", leave))


def direct_launcher(
    kernel: Any, compiled: Any, device: int, given: int, keywords: dict[str, Any]
) -> Callable[[int, tuple[Any, ...]], None]:
    """A function that launches what `kernel[grid](...)` has returned, on the device's current stream.

    It takes the number of programs, and the kernel's first `given` arguments. The rest are those in `keywords`.
    """
    rest = kernel.params[given:]
    if names := [parameter.name for parameter in rest if not parameter.is_constexpr]:
        raise TypeError(f"{kernel.__name__} takes {', '.join(names)} at run time, so pass them by position")
    if names := [parameter.name for parameter in kernel.params[:given] if parameter.is_constexpr]:
        raise TypeError(f"{kernel.__name__} is compiled for each value of {', '.join(names)}, so pass them by keyword")
    constants = [keywords.get(parameter.name, parameter.default) for parameter in rest]
    run, function, metadata = compiled.run, compiled.function, compiled.packed_metadata
    get_stream = triton.runtime.driver.active.get_current_stream

    def run_compiled(programs: int, arguments: tuple[Any, ...]) -> None:
        run(programs, 1, 1, get_stream(device), function, metadata, None, None, None, *arguments, *constants)

    vars(run_compiled)["compiled"] = compiled  # it unloads the function when it is freed
    return run_compiled
