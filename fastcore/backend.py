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
    """Force ``"cpp"``, ``"cuda"`` or ``"reference"`` on all threads, or return to ``"auto"``.

    It takes effect at once and overrides ``FASTCORE_BACKEND``. In a ``with`` statement it lasts to the end of the
    block. An op that the forced backend cannot run raises :class:`BackendError`.
    """
    undo = ExitStack()
    undo.callback(_select.force(name))
    return undo


def explain(device: torch.device | str = "cpu") -> dict[str, Choice]:
    """The backend that each op would use for ordinary tensors on ``device``, with the reason."""
    return {op: _select.choose(op, torch.device(device)) for op in _OPS}


def instruction_set() -> str | None:
    """``"avx512"``, ``"avx2"``, ``"neon"`` or ``"baseline"``; ``None`` without the extension."""
    extension = _select.extension()
    return extension.isa() if extension else None


def threads() -> int:
    """The threads that the extension would use now. It follows ``torch.set_num_threads``."""
    extension = _select.extension()
    return _select.threads() if extension and extension.threaded else 1
