"""Launches Triton kernels at little cost to the host."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
import triton

from fastcore._compat import triton_launch

# Options of every launch. Triton 3.9 warns unless this one is given, and 3.10 turns it off by default.
LAUNCH = {"enable_fp_fusion": True}

_launchers: dict[tuple[Any, ...], Callable[[int, tuple[Any, ...]], None]] = {}


def launch(kernel: Any, programs: int, *arguments: Any, **options: Any) -> None:
    """As `kernel[(programs,)](*arguments, **options)`, on the first argument's device and its current stream.

    Triton takes several times as long to find a compiled kernel as to launch it. So only the first launch of each goes
    through Triton's own code. Run-time arguments go by position, and `tl.constexpr` ones by keyword.
    """
    if torch.version.hip:
        options.pop("maxnreg", None)  # Triton refuses this option on ROCm
    device = arguments[0].get_device()
    if type(kernel) is not triton.JITFunction or not triton_launch.can_launch_directly():
        with on(arguments[0].device):
            kernel[(programs,)](*arguments, **LAUNCH | options)
        return
    current = triton_launch.current_device()
    if 0 <= device != current:
        with torch.cuda.device(device):
            launch(kernel, programs, *arguments, **options)
        return
    key = (kernel.fn, current, triton_launch.specializer(current)(arguments), *options.items())
    if launcher := _launchers.get(key):
        launcher(programs, arguments)
    elif compiled := kernel[(programs,)](*arguments, **LAUNCH | options):
        _launchers[key] = triton_launch.direct_launcher(kernel, compiled, current, len(arguments), options)


def ceil_div(count: int, size: int) -> int:
    """As `triton.cdiv`, which takes microseconds to find out that it is not inside a kernel."""
    return -(-count // size)


def on(device: torch.device) -> AbstractContextManager[object]:
    """Make `device` the current one, since Triton launches there whichever device the tensors are on."""
    is_current = device.type != "cuda" or device.index == torch.cuda.current_device()
    return nullcontext() if is_current else torch.cuda.device(device)


def current_stream(device: torch.device) -> int | None:
    """The handle of the device's current stream. torch's own function takes microseconds to wrap it in an object."""
    return triton_launch.current_stream(device.index) if device.type == "cuda" else None


def capturing(device: torch.device) -> bool:
    """Whether a CUDA graph is being captured. Call it under `on(device)`."""
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()
