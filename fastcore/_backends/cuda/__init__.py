"""Launches of the GPU kernels. Each op's module has a `self_check(device)` that raises if its kernels are wrong."""

from __future__ import annotations

from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor

# Options of every launch. Triton 3.9 warns unless this one is given, and 3.10 turns it off by default.
LAUNCH = {"enable_fp_fusion": True}


def on(device: torch.device) -> AbstractContextManager[object]:
    """Triton launches on the current device, whichever one the tensors are on."""
    return torch.cuda.device(device) if device.type == "cuda" else nullcontext()


def capturing(device: torch.device) -> bool:
    """Whether launches go into a CUDA graph now. Call it under `on(device)`."""
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def in_memory(tensor: Tensor) -> Tensor:
    """Kernels read memory, but autograd hands out zeros that have none, and `z.conj().imag` is negated lazily."""
    return tensor.clone() if tensor._is_zerotensor() or tensor.is_neg() else tensor
