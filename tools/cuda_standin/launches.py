"""Does a kernel's work at once, or keeps it for the replays of the graph that its stream is capturing."""

from __future__ import annotations

import ctypes
from collections.abc import Callable
from typing import Any

from tools import cuda_standin

PINNED = -1  # as in state.h

_library = cuda_standin.library()
_captured: list[Callable[[], object]] = []


def count(stream: int) -> None:
    """Count a launch that does not go through the driver."""
    if _library.standin_launch(ctypes.c_void_p(stream)):
        raise RuntimeError("the kernel was launched on a stream of a device that is not the current one")


def capturing(stream: int) -> bool:
    return bool(_library.standin_is_capturing(ctypes.c_void_p(stream)))


def enqueue(stream: int, work: Callable[[], object]) -> None:
    """`work` must hold only addresses, as a graph does. Then a tensor that is freed too soon spoils the replay."""
    if capturing(stream):
        _captured.append(work)
    else:
        work()


def check_address(address: int, device: int, name: str) -> None:
    owner = _library.standin_device_of(ctypes.c_void_p(address))
    if address and owner not in (device, PINNED):
        place = f"cuda:{owner}" if owner >= 0 else "the host"
        raise ValueError(f"{name} is on {place}, but the kernel was launched on cuda:{device}")


def replay_graphs(torch: Any) -> None:
    graph_class = torch.cuda.CUDAGraph
    capture_end, replay = graph_class.capture_end, graph_class.replay

    def keep_work(graph: Any) -> None:
        graph.work, _captured[:] = list(_captured), []
        capture_end(graph)

    def redo_work(graph: Any) -> None:
        replay(graph)
        for work in graph.work:
            work()

    graph_class.capture_end, graph_class.replay = keep_work, redo_work
