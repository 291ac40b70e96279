"""Lets a command that is called from Python leave the process's settings as it found them."""

from __future__ import annotations

from contextlib import ExitStack

import torch
from monai.data import get_track_meta, set_track_meta
from monai.utils import get_seed, set_determinism

from fastcore.training._random import get_random_states, set_random_states


def restore_on_exit(held: ExitStack) -> None:
    """The callbacks run in reverse, so each corrects what those below it overwrite."""
    held.callback(set_track_meta, get_track_meta())
    for flag in ("deterministic", "benchmark"):
        held.callback(setattr, torch.backends.cudnn, flag, getattr(torch.backends.cudnn, flag))
    held.callback(set_random_states, get_random_states())
    held.callback(torch.manual_seed, torch.initial_seed())  # for the GPUs, if CUDA has not started yet
    held.callback(set_determinism, get_seed())
    if torch.cuda.is_initialized():
        held.callback(torch.cuda.set_device, torch.cuda.current_device())
