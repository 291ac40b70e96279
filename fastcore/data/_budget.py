"""Decides whether each cached sample is held on a GPU, in host memory, or not at all."""

from __future__ import annotations

import logging
from collections import Counter
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np
import torch

from fastcore._memory import is_out_of_memory
from fastcore._targets.monai.datasets.storage import Stored, arrays_of
from fastcore._tree import map_leaves, unchanged

FREE_SHARE = 0.5  # of a GPU's free memory; the rest is the model's
HOST = torch.device("cpu")

T = TypeVar("T")
_log = logging.getLogger("fastcore.data")


def resolve_device(device: torch.device | str | int | None) -> torch.device | None:
    """The device with an explicit index, since the current GPU differs between threads."""
    if device is None:
        return None
    device = torch.device(device)
    if device.type != "cuda":
        return HOST if device.type == "cpu" else device
    if (device.index or 0) >= torch.cuda.device_count():
        raise ValueError(f"device is {device}, but this machine has {torch.cuda.device_count()} CUDA devices")
    return torch.device("cuda", torch.cuda.current_device() if device.index is None else device.index)


class Budget:
    """Keeps a cache within `limit` bytes.

    For a cache on a GPU, the limit is on that GPU's memory, and further samples wait in host memory. For a cache in
    host memory, further samples are not cached.
    """

    def __init__(self, device: torch.device | None, limit: int | None) -> None:
        self.device, self.limit = device, limit
        self.left: dict[torch.device, float] = {}  # bytes
        self._resident: list[Stored] = []  # the arrays on a GPU
        self._reported = False

    def aim(self, sample: Any) -> None:
        """Set the device that a sample's images are read onto. Index lists stay on the host, to avoid GPU syncs."""

        def set_device(leaf: Any) -> None:
            if type(leaf) is Stored and leaf.kind is not np.ndarray and leaf.values.dim() > 1:
                leaf.device = self.device or leaf.device

        map_leaves(set_device, sample, unchanged)

    def admit(self, sample: Any) -> bool:
        """Move a packed sample to its device if it fits there, else to the host. False if it is not to be cached."""
        self.aim(sample)
        arrays = arrays_of(sample)
        for_gpu = [stored for stored in arrays if stored.device != HOST]
        needs: Counter[torch.device] = Counter()
        for stored in for_gpu or arrays:
            needs[stored.device] += stored.values.nbytes
        fits = all(size <= self._room(device) for device, size in needs.items())
        if fits:
            try:
                for stored in for_gpu:
                    stored.move(stored.device)
            except torch.OutOfMemoryError:
                self.shrink()
            else:
                self._resident += for_gpu
                self.left |= {device: self.left[device] - size for device, size in needs.items()}
                return True
        for stored in for_gpu:
            stored.move(HOST, copy=True)  # it may be the caller's, and must be as far out of reach as those on the GPU
        return bool(for_gpu)

    def shrink(self) -> bool:
        """After running out of GPU memory: move half of the arrays off it, and admit no more. False if it had none."""
        self.left = dict.fromkeys(self.left, 0)
        keep, had = len(self._resident) // 2, bool(self._resident)
        while len(self._resident) > keep:
            self._resident.pop().move(HOST)
        return had

    def retrying(self, load: Callable[[], T]) -> T:
        """Call `load`, shrinking the GPU cache each time that its transforms run out of GPU memory."""
        while True:
            try:
                return load()
            except RuntimeError as error:
                if not is_out_of_memory(error) or not self.shrink():
                    raise

    def report(self, message: str) -> None:
        """Log a warning, once per cache."""
        if not self._reported:
            self._reported = True
            _log.warning(message)

    def _room(self, device: torch.device) -> float:
        if device not in self.left:
            self.left[device] = self.limit if self.limit is not None else FREE_SHARE * _free_bytes(device)
        return self.left[device]


def _free_bytes(device: torch.device) -> float:
    if device.type != "cuda":
        return float("inf")
    idle = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + idle
