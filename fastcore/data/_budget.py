"""Decides where each cached sample lives."""

from __future__ import annotations

import logging
from collections import Counter
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np
import torch

from fastcore._tree import leaves, map_leaves, unchanged
from fastcore.data._storage import Stored

FREE_SHARE = 0.5  # of a GPU's free memory; the rest is the model's
HOST = torch.device("cpu")

T = TypeVar("T")
_log = logging.getLogger("fastcore.data")


def resolve_device(device: torch.device | str | int | None) -> torch.device | None:
    """With its index, since the current device differs between threads."""
    if device is None:
        return None
    device = torch.device(device)
    if device.type != "cuda":
        return HOST if device.type == "cpu" else device
    if (device.index or 0) >= torch.cuda.device_count():
        raise ValueError(f"device is {device}, but this machine has {torch.cuda.device_count()} CUDA devices")
    return torch.device("cuda", torch.cuda.current_device() if device.index is None else device.index)


def arrays_of(sample: Any) -> list[Stored]:
    return list({id(leaf): leaf for leaf in leaves(sample) if isinstance(leaf, Stored)}.values())


class Budget:
    """`limit` is on a GPU's memory if arrays are bound for one, with the rest in host memory. Else on the host's."""

    def __init__(self, device: torch.device | None, limit: int | None) -> None:
        self.device, self.limit = device, limit
        self.left: dict[torch.device, float] = {}
        self._resident: list[Stored] = []
        self._reported = False

    def aim(self, sample: Any) -> None:
        """Have a sample's images read onto the device. Index lists stay behind: each look at one would sync."""

        def aim_one(leaf: Any) -> None:
            if isinstance(leaf, Stored) and leaf.kind is not np.ndarray and leaf.values.dim() > 1:
                leaf.device = self.device or leaf.device

        map_leaves(aim_one, sample, unchanged)

    def admit(self, sample: Any) -> bool:
        """Put a packed sample where it belongs. False if the cache has no room for it at all."""
        self.aim(sample)
        arrays = arrays_of(sample)
        away = [stored for stored in arrays if stored.device != HOST]
        needs: Counter[torch.device] = Counter()
        for stored in away or arrays:
            needs[stored.device] += stored.values.nbytes
        fits = all(size <= self._room(device) for device, size in needs.items())
        if fits:
            try:
                for stored in away:
                    stored.values = stored.values.to(stored.device)
            except torch.OutOfMemoryError:
                self.shrink()
            else:
                self._resident += away
                self.left |= {device: self.left[device] - size for device, size in needs.items()}
                return True
        for stored in away:
            stored.values = stored.values.to(HOST)
        return bool(away)

    def shrink(self) -> bool:
        """After a GPU ran out of memory: send half of what it holds to the host, and take no more."""
        self.left = dict.fromkeys(self.left, 0)
        keep, had = len(self._resident) // 2, bool(self._resident)
        while len(self._resident) > keep:
            stored = self._resident.pop()
            stored.values = stored.values.to(HOST)
        return had

    def retrying(self, load: Callable[[], T]) -> T:
        """Run cached transforms, which may need the GPU's memory themselves."""
        while True:
            try:
                return load()
            except RuntimeError as error:
                if not is_out_of_memory(error) or not self.shrink():
                    raise

    def report(self, message: str) -> None:
        if not self._reported:
            self._reported = True
            _log.warning(message)

    def _room(self, device: torch.device) -> float:
        if device not in self.left:
            self.left[device] = self.limit if self.limit is not None else FREE_SHARE * _free_bytes(device)
        return self.left[device]


def is_out_of_memory(error: BaseException | None) -> bool:
    """MONAI wraps a transform's error in others."""
    while error is not None and not isinstance(error, torch.OutOfMemoryError):
        error = error.__cause__
    return error is not None


def _free_bytes(device: torch.device) -> float:
    if device.type != "cuda":
        return float("inf")
    idle = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + idle
