"""Options and helpers for launching GPU kernels."""

from __future__ import annotations

from contextlib import AbstractContextManager, nullcontext

import torch

# Options of every launch. Triton 3.9 warns unless this one is given, and 3.10 turns it off by default.
LAUNCH = {"enable_fp_fusion": True}


def on(device: torch.device) -> AbstractContextManager[object]:
    """Make `device` the current one, since Triton launches there whichever device the tensors are on."""
    return torch.cuda.device(device) if device.type == "cuda" else nullcontext()


def capturing(device: torch.device) -> bool:
    """Whether a CUDA graph is being captured. Call it under `on(device)`."""
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()
