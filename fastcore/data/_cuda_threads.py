"""Chooses the CUDA device of a thread that fastcore starts.

The current device is per thread, and a new thread starts on GPU 0. Left there, its first CUDA call would create a
context on GPU 0 for every rank of a job, and "cuda" would mean another GPU than it does in the training loop.
"""

from __future__ import annotations

from collections.abc import Callable

import torch


def cuda_thread_initializer(device: torch.device | None = None) -> Callable[[], None]:
    """A function for a new thread to call first. Call this one on the thread that starts it.

    It selects `device` if that is a GPU, and otherwise the calling thread's current GPU.
    """
    index: int | None
    if device is not None and device.type == "cuda":
        index = device.index
    else:
        # Selecting GPU 0 is needless, and would create a context there for a thread that may never use CUDA.
        index = (torch.cuda.current_device() or None) if torch.cuda.is_initialized() else None

    def initialize() -> None:
        if index is not None:
            torch.cuda.set_device(index)

    return initialize
