"""Picks the backend. No other module asks whether the extension, Triton or CuPy exists."""

from __future__ import annotations

import functools
import importlib
import os
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from types import ModuleType

import torch

NAMES = ("auto", "cpp", "cuda", "reference")
# Each op's file name.
OPS = {"dice": "dice", "dice_metric": "dice_metric", "adam": "step", "sgd": "step", "gather": "gather"}
OPS |= {name: name for name in ("box_convert", "box_overlap", "nms")}

_NATIVE = {"cpu": "cpp", "cuda": "cuda"}
_CURES = {
    "cpp": "Reinstall fastcore-train with a C++17 compiler, and without FASTCORE_NO_EXTENSION",
    "cuda": "Install the extra cuda12 or cuda13 of fastcore-train, to match torch's CUDA version",
}


class BackendError(RuntimeError):
    """A forced backend cannot run."""


class BackendWarning(RuntimeWarning):
    """The default backend is missing or broken, and plain PyTorch runs in its place."""


@dataclass(frozen=True)
class Choice:
    """A backend's name, and why it is the one to run."""

    backend: str
    reason: str


_forced: dict[object, str] = {}  # the latest entry rules; blocks on different threads may end in any order
_faults: dict[tuple[object, ...], str | None] = {}
_warned: set[str] = set()
_first_process = os.getpid()
_CPU = torch.device("cpu")
# os.environ.get takes a microsecond to miss, which is as long as a small op.
_environment, _VARIABLE = os.environ._data, os.environ.encodekey("FASTCORE_BACKEND")  # type: ignore[attr-defined]


def force(name: str) -> Callable[[], object]:
    """Force a backend, and return the function that undoes it."""
    if name not in NAMES:
        raise ValueError(f"the backend must be one of {', '.join(NAMES)}; got {name!r}")
    token = object()
    _forced[token] = name
    return functools.partial(_forced.pop, token)


def select(op: str, device: torch.device, gap: str | None = None) -> str:
    """The backend to run now. `gap` names something in the input that only `reference` covers."""
    if not (gap or _forced or _VARIABLE in _environment) and device == _CPU and not _fault(op, "cpp", _CPU):
        return "cpp"
    name, _, fault = _decide(op, device, gap)
    if fault and (missing := _NATIVE[device.type]) not in _warned:
        _warned.add(missing)
        warnings.warn(
            f"fastcore's {missing} backend is unavailable: {fault}. Using the slower reference backend. "
            f"{_CURES[missing]}; or set FASTCORE_BACKEND=reference to silence this.",
            BackendWarning,
            stacklevel=2,
        )
    return name


def native(op: str) -> ModuleType | None:
    """The op's cpp module, if that is what CPU input gets now. It is a shortcut for small calls."""
    if (_forced or _VARIABLE in _environment) and _request()[0] not in ("auto", "cpp"):
        return None
    return module(op, "cpp") if _faults.get((op, "cpp"), "") is None or not _fault(op, "cpp", _CPU) else None


def unrecorded(tensor: torch.Tensor) -> bool:
    """Whether a kernel may read the tensor's memory unseen: no compiler, tracer or transform needs to follow."""
    return not (
        torch.compiler.is_compiling()
        or type(tensor) not in (torch.Tensor, torch.nn.Parameter)
        or torch._C._len_torch_dispatch_stack()
        or torch._C._is_tracing()
        or torch._C._are_functorch_transforms_active()
        or torch.autograd.forward_ad._current_level >= 0
        or torch._C._functorch.is_legacy_batchedtensor(tensor)
    )


def optional(op: str, device: torch.device) -> str | None:
    """The backend for an op that is only worth running compiled, or None to do without it."""
    name = _request()[0]
    if name not in ("auto", "reference") and _wrong_device(name, device):
        return None  # such as a host cache that feeds a GPU, with cuda forced
    chosen = select(op, device)
    return None if (name, chosen) == ("auto", "reference") else chosen


def choose(op: str, device: torch.device) -> Choice:
    name, reason, fault = _decide(op, device, None)
    return Choice(name, f"{reason}: {fault}" if fault else reason)


@functools.cache
def module(op: str, backend: str) -> ModuleType:
    return importlib.import_module(f"fastcore._backends.{backend}.{OPS[op]}")


def extension() -> ModuleType | None:
    return None if _fault("dice", "cpp", _CPU) else module("dice", "cpp")._C


def threads() -> int:
    # OpenMP's pool does not survive a fork: a team of two would wait forever.
    return torch.get_num_threads() if os.getpid() == _first_process else 1


def _request() -> tuple[str, str]:
    if names := list(_forced.values()):
        return names[-1], "fastcore.backend.use"
    name = os.environ.get("FASTCORE_BACKEND", "").strip().lower() or "auto"
    if name not in NAMES:
        raise BackendError(f"FASTCORE_BACKEND must be one of {', '.join(NAMES)}; got {name!r}")
    return name, "FASTCORE_BACKEND"


def _decide(op: str, device: torch.device, gap: str | None) -> tuple[str, str, str | None]:
    """The backend, the reason, and the fault that made it fall back, if any."""
    name, source = _request()
    if name != "auto":
        if name != "reference":
            problem = f"only reference covers {gap}" if gap else _wrong_device(name, device)
            if not problem and (fault := _fault(op, name, device)):
                problem = f"{fault}. {_CURES[name]}"
            if problem:
                raise BackendError(f"the {name} backend was forced by {source}, but cannot run {op}: {problem}")
        return name, f"forced by {source}", None
    native = _NATIVE.get(device.type)
    if gap or not native:
        return "reference", f"no compiled kernel covers {gap or device.type + ' tensors'}", None
    if fault := _fault(op, native, device):
        return "reference", f"{native} is unavailable", fault
    return native, f"the default for {device.type} tensors", None


def _wrong_device(name: str, device: torch.device) -> str | None:
    # Triton's interpreter follows the addresses in a pointer table itself, so it needs them in host memory.
    interpreted = name == "cuda" and os.environ.get("TRITON_INTERPRET") == "1"
    needed = "cpu" if name == "cpp" or interpreted else "cuda"
    if device.type == needed:
        return None
    hint = "; with TRITON_INTERPRET=1 it takes CPU tensors" if name == "cuda" else ""
    return f"it takes {needed} tensors, and these are on {device}{hint}"


def _fault(op: str, name: str, device: torch.device) -> str | None:
    """What stops a compiled backend from running an op, if anything. Found once per process."""
    key = (OPS[op], name, device) if name == "cuda" else (OPS[op], name)  # a device is slow to hash
    if key in _faults:
        return _faults[key]
    fault = None
    try:
        backend = module(op, name)
    except (ImportError, OSError) as error:
        fault = f"{'the C++ extension' if name == 'cpp' else 'Triton'} did not load ({error})"
    if name == "cuda" and not fault:
        if device.type == "cuda" and torch.cuda.is_available() and torch.cuda.is_current_stream_capturing():
            return None  # the check would end up in the graph, so it waits for a call outside
        try:
            backend.self_check(device)
        except Exception as error:  # a compiler or driver can fail in any way
            fault = f"its {op} kernels failed their first-use check ({type(error).__name__}: {error})"
    _faults[key] = fault
    return fault
