"""Saves and restores the global random generators, as values that load with `weights_only=True`."""

from __future__ import annotations

import json
import random
from typing import Any

import numpy as np
import torch


def get_random_states() -> dict[str, Any]:
    return {
        "torch": torch.get_rng_state(),
        "cuda": [torch.cuda.get_rng_state(gpu) for gpu in _gpus()] if torch.cuda.is_initialized() else [],
        "numpy": json.dumps(np.random.get_state(legacy=False), default=np.ndarray.tolist),
        "python": random.getstate(),
    }


def set_random_states(states: dict[str, Any]) -> None:
    torch.set_rng_state(states["torch"].cpu())
    if states["cuda"] and torch.cuda.is_available():
        for gpu, state in zip(_gpus(), states["cuda"], strict=False):
            torch.cuda.set_rng_state(state.cpu(), gpu)
    np.random.set_state(json.loads(states["numpy"]))
    random.setstate(states["python"])


def _gpus() -> list[int]:
    """The GPUs' indices, starting from the current one, since a rank may resume on another GPU."""
    first, count = torch.cuda.current_device(), torch.cuda.device_count()
    return [(first + offset) % count for offset in range(count)]
