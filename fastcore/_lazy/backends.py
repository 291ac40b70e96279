"""Whether lazy images can be computed on a device."""

from __future__ import annotations

import torch

from fastcore._ops.select import select_if_compiled, usual_device


class Backends(dict[torch.device, str]):
    """Each device's backend for the gather, or "" where transforms are better run as they were written."""

    def __missing__(self, device: torch.device) -> str:
        self[device] = select_if_compiled("gather", device) or ""
        return self[device]


def missing_backend(device: torch.device | None = None) -> str | None:
    """Why nothing is fused for images on a device, by default the usual one, if the reason is the installation."""
    return None if Backends()[device or usual_device()] else "the compiled backend is not available"
