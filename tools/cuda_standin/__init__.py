"""A stand-in for CUDA's runtime and driver, on which a CUDA build of torch runs with no GPU.

Device memory is host memory, and all work is done at once, on the CPU. So it shows what a program asks of a GPU: its
devices, streams, copies, waits and captures. It shows neither races between streams nor a GPU's rounding or speed.
"""

from __future__ import annotations

import ctypes
import os
from typing import NamedTuple

FOLDER_VARIABLE, KERNELS_VARIABLE = "CUDA_STANDIN_FOLDER", "CUDA_STANDIN_KERNELS"
LIBRARY = "libcuda.so.1"


class Counters(NamedTuple):
    """What this process has asked of all devices. The fields are in the order of `Counter` in state.h."""

    launches: int
    syncs: int  # waits for a stream, an event or a device
    uploads: int
    uploaded_bytes: int
    downloads: int
    downloaded_bytes: int
    peer_copies: int  # from one device to another

    def since(self, earlier: Counters) -> Counters:
        return Counters(*(now - then for now, then in zip(self, earlier, strict=True)))


def active() -> bool:
    """Whether this process runs on the stand-in."""
    return FOLDER_VARIABLE in os.environ


def library() -> ctypes.CDLL:
    return ctypes.CDLL(os.path.join(os.environ[FOLDER_VARIABLE], LIBRARY))


def counters() -> Counters:
    return Counters(*(ctypes.c_long * len(Counters._fields)).in_dll(library(), "standin_counters"))


def contexts() -> list[int]:
    """The devices on which this process has a CUDA context. On a GPU, each takes hundreds of MiB."""
    mask = ctypes.c_long.in_dll(library(), "standin_contexts").value
    return [device for device in range(mask.bit_length()) if mask >> device & 1]
