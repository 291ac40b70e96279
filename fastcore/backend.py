"""Force a backend, or ask which one would run.

``cpp`` is the C++ extension, the default on CPU. ``cuda`` is the Triton and CuPy kernels, the default on an
NVIDIA GPU. ``reference`` is plain PyTorch, which runs anywhere.
"""

from __future__ import annotations

from contextlib import AbstractContextManager, ExitStack

import torch

from fastcore._ops import select as _select
from fastcore._ops.errors import BackendError, BackendWarning
from fastcore._ops.registry import OPS as _OPS
from fastcore._ops.select import Choice

__all__ = ["BackendError", "BackendWarning", "Choice", "explain", "instruction_set", "threads", "use"]


def use(name: str) -> AbstractContextManager[object]:
    """Force a backend on all threads.

    It takes effect at once, and overrides ``FASTCORE_BACKEND``. Input that the forced backend does not support raises
    :class:`BackendError`. An op that has no kernel for that backend uses ``"reference"``.

    Args:
        name: ``"cpp"``, ``"cuda"``, ``"reference"``, or ``"auto"`` for the default choice.

    Returns:
        A context manager that undoes the change on exit. Without ``with``, the change lasts.

    Example:
        >>> from fastcore import backend
        >>> with backend.use("reference"):
        ...     backend.explain()["dice"].backend
        'reference'
    """
    undo = ExitStack()
    undo.callback(_select.force(name))
    return undo


def explain(device: torch.device | str = "cpu") -> dict[str, Choice]:
    """Report which backend each op would use, and why.

    Args:
        device: where the op's tensors would be.

    Returns:
        A :class:`Choice` for each op, by the op's name.
    """
    return {op: _select.choose(op, torch.device(device)) for op in _OPS}


def instruction_set() -> str | None:
    """Report the SIMD instruction set that the C++ extension uses.

    Returns:
        ``"avx512"``, ``"avx2"``, ``"neon"`` or ``"baseline"``; ``None`` without the extension.
    """
    extension = _select.extension()
    return extension.isa() if extension else None


def threads() -> int:
    """Report how many threads the C++ extension would use now.

    Returns:
        ``torch.get_num_threads()``; or 1 in a forked process, and without the extension or OpenMP.
    """
    extension = _select.extension()
    return _select.threads() if extension and extension.threaded else 1
