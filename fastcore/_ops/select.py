"""Picks the backend. No other module asks whether the extension, Triton or CuPy exists."""

from __future__ import annotations

import contextlib
import functools
import importlib
import os
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from types import ModuleType, SimpleNamespace
from typing import Any

import torch

from fastcore._ops.errors import BackendError, BackendWarning
from fastcore._ops.registry import BACKEND_FILES, OPS

NAMES = ("auto", "cpp", "cuda", "reference")

_NATIVE = {"cpu": "cpp", "cuda": "cuda"}
_REMEDIES = {
    "cpp": "Reinstall fastcore-train with a C++17 compiler, and without FASTCORE_NO_EXTENSION",
    "cuda": "Install the extra cuda12 or cuda13 of fastcore-train, to match torch's CUDA version",
}
_NO_CUPY = "CuPy is not installed"  # it is optional: without it, CUDA tensors go through MONAI's transforms


@dataclass(frozen=True)
class Choice:
    """The backend that an op would use, as :func:`fastcore.backend.explain` reports it.

    Args:
        backend: ``"cpp"``, ``"cuda"`` or ``"reference"``.
        reason: why it was chosen, in words.
    """

    backend: str
    reason: str


_forced: dict[object, str] = {}  # the latest entry wins; blocks on different threads may end in any order
_load_errors: dict[tuple[object, ...], str | None] = {}  # what `_load_error` has found
_warned: set[str] = set()
_importing_pid = os.getpid()
_CPU = torch.device("cpu")


def force(name: str) -> Callable[[], object]:
    """Force a backend, and return the function that undoes it."""
    if name not in NAMES:
        raise ValueError(f"the backend must be one of {', '.join(NAMES)}; got {name!r}")
    token = object()
    _forced[token] = name
    return functools.partial(_forced.pop, token)


def keeping_backend() -> Callable[[], Callable[[], object]]:
    """A function that forces the backend that is asked for now, if another is by then. It returns as `force` does."""
    name = _requested_backend()[0]
    return lambda: force(name) if _requested_backend()[0] != name else lambda: None


def select(op: str, device: torch.device, fallback_reason: str | None = None) -> str:
    """The backend to run now. `fallback_reason` names something in the input that only `reference` handles."""
    if not fallback_reason and device == _CPU and _defaults_to_cpp(op):
        return "cpp"
    name, _, load_error = _decide(op, device, fallback_reason)
    if load_error and load_error != _NO_CUPY:
        missing = _NATIVE[device.type]
        if (topic := load_error if missing == "cuda" else missing) not in _warned:  # GPU kernels fail one by one
            _warned.add(topic)
            warnings.warn(
                f"fastcore's {missing} backend is unavailable: {load_error}. Slower code runs in its place. "
                f"{_REMEDIES[missing]}; or ignore fastcore.backend.BackendWarning to silence this.",
                BackendWarning,
                stacklevel=2,
            )
    return name


def cpu_implementation(op: str) -> ModuleType | None:
    """The op's cpp backend if CPU input would use it now, else None. It is faster than `select`, for small calls."""
    if _defaults_to_cpp(op) or (_requested_backend()[0] in ("auto", "cpp") and not _load_error(op, "cpp", _CPU)):
        return implementation(op, "cpp")
    return None


def select_if_compiled(op: str, device: torch.device) -> str | None:
    """Like `select`, but None in place of a fallback: for an op whose `reference` is slower than not using it."""
    if device == _CPU and _defaults_to_cpp(op):
        return "cpp"
    name = _requested_backend()[0]
    if name not in ("auto", "reference") and _wrong_device(name, device):
        return None  # CPU tensors while cuda is forced, as from a host cache: skip the op, and do not raise
    chosen = select(op, device)
    return None if (name, chosen) == ("auto", "reference") else chosen


def usual_device() -> torch.device:
    """Where tensors that have yet to be seen are expected: on the GPU if the cuda backend is forced, else the CPU."""
    if _requested_backend()[0] == "cuda" and _wrong_device("cuda", _CPU) and torch.cuda.is_available():
        return torch.device("cuda", torch.cuda.current_device())
    return _CPU


def choose(op: str, device: torch.device) -> Choice:
    """What `select` would return for ordinary tensors, with the reason and without a warning."""
    name, reason, load_error = _decide(op, device, None)
    return Choice(name, f"{reason}: {load_error}" if load_error else reason)


@functools.cache
def implementation(op: str, backend: str) -> Any:
    """The object that has the op's entry points for one backend as its attributes."""
    entry, name = OPS[op], BACKEND_FILES[backend]
    module = importlib.import_module(f"fastcore._ops.{entry.module}")
    if hasattr(module, "__path__"):
        return importlib.import_module(f"{module.__name__}.{name}")
    functions = entry.entry_points + ("self_check",) * (backend == "cuda")
    return SimpleNamespace(**{function: getattr(module, f"{name}_{function}") for function in functions})


def extension() -> Any:
    """The C++ extension, or None if it did not load."""
    has_loaded = _load_errors.get(("dice", "cpp"), "") is None  # any op will do
    return _import_extension() if has_loaded or not _load_error("dice", "cpp", _CPU) else None


@functools.cache
def _import_extension() -> ModuleType:
    return importlib.import_module("fastcore._ops.extension")._C


def threads() -> int:
    """How many threads a C++ kernel may use."""
    # OpenMP's pool does not survive a fork: a team of two would wait forever.
    return torch.get_num_threads() if os.getpid() == _importing_pid else 1


def _defaults_to_cpp(op: str) -> bool:
    """The fast path of selection: no backend is forced, and the op's C++ backend has already loaded."""
    loaded = _load_errors.get((op, "cpp"), "") is None
    return loaded and not _forced and not _import_extension().is_backend_variable_set()


def _requested_backend() -> tuple[str, str]:
    """The backend that the user asked for, or "auto"; and how they asked, for messages."""
    if names := list(_forced.values()):
        return names[-1], "fastcore.backend.use"
    name = os.environ.get("FASTCORE_BACKEND", "").strip().lower() or "auto"
    if name not in NAMES:
        raise BackendError(f"FASTCORE_BACKEND must be one of {', '.join(NAMES)}; got {name!r}")
    return name, "FASTCORE_BACKEND"


def _decide(op: str, device: torch.device, fallback_reason: str | None) -> tuple[str, str, str | None]:
    """The backend, the reason for it, and the load error that caused a fallback, if any."""
    name, source = _requested_backend()
    backends = OPS[op].backends
    if name not in ("auto", *backends):
        # Forcing a backend does not rule out the ops that it lacks.
        if not _wrong_device(name, device):
            return "reference", f"{op} has no {name} kernel", None
    elif name != "auto":
        if name != "reference":
            problem = f"only reference covers {fallback_reason}" if fallback_reason else _wrong_device(name, device)
            if not problem and (load_error := _load_error(op, name, device)):
                problem = f"{load_error}. {_REMEDIES[name]}"
            if problem:
                raise BackendError(f"the {name} backend was forced by {source}, but cannot run {op}: {problem}")
        return name, f"forced by {source}", None
    native = _NATIVE.get(device.type)
    if fallback_reason or not native:
        return "reference", f"no compiled kernel covers {fallback_reason or device.type + ' tensors'}", None
    if native not in backends:
        return "reference", f"{op} has no {native} kernel", None
    if load_error := _load_error(op, native, device):
        return "reference", f"{native} is unavailable", load_error
    return native, f"the default for {device.type} tensors", None


def _wrong_device(name: str, device: torch.device) -> str | None:
    # Triton's interpreter follows the addresses in a pointer table itself, so it needs them in host memory.
    interpreted = name == "cuda" and os.environ.get("TRITON_INTERPRET") == "1"
    needed = "cpu" if name == "cpp" or interpreted else "cuda"
    if device.type == needed:
        return None
    hint = "; with TRITON_INTERPRET=1 it takes CPU tensors" if name == "cuda" else ""
    return f"it takes {needed} tensors, and these are on {device}{hint}"


def _load_error(op: str, name: str, device: torch.device) -> str | None:
    """Why a compiled backend cannot run an op, or None if it can. It is checked once per process."""
    key = (OPS[op].module, name, device) if name == "cuda" else (op, name)  # a device is slow to hash
    if key in _load_errors:
        return _load_errors[key]
    load_error = None
    try:
        if name == "cpp":
            _import_extension()
        backend = implementation(op, name)
    except (ImportError, OSError) as error:
        load_error = f"{'the C++ extension' if name == 'cpp' else 'Triton'} did not load ({error})"
    if name == "cuda" and not load_error:
        if device.type == "cuda" and torch.cuda.is_available() and torch.cuda.is_current_stream_capturing():
            return None  # the check would be captured into the graph, so it waits for a later call
        try:
            with _syncs_allowed(device):
                backend.self_check(device)
        except Exception as error:  # a compiler or driver can fail in any way
            failed = f"its {op} kernels failed their first-use check ({type(error).__name__}: {error})"
            load_error = _NO_CUPY if isinstance(error, ModuleNotFoundError) and error.name == "cupy" else failed
    _load_errors[key] = load_error
    return load_error


@contextlib.contextmanager
def _syncs_allowed(device: torch.device) -> Iterator[None]:
    """A first-use check reads its results. It must not fail for that while the user is looking for syncs."""
    if mode := device.type == "cuda" and torch.cuda.is_initialized() and torch.cuda.get_sync_debug_mode():
        torch.cuda.set_sync_debug_mode("default")
    try:
        yield
    finally:
        if mode:
            torch.cuda.set_sync_debug_mode(mode)
