"""Gets batches onto a device."""

from __future__ import annotations

from collections.abc import Iterator
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from fastcore._tree import as_plain_tensor, leaves, map_leaves, unchanged, wrap_as_subclass


def moved(batch: Any, device: torch.device) -> Any:
    """The batch with each tensor, and anything else with a `to` method, on the device."""
    return map_leaves(lambda leaf: leaf.to(device) if hasattr(leaf, "to") else leaf, batch, unchanged)


class SideStream:
    """Makes and copies batches on a CUDA stream of their own, beside the model's.

    The pinned buffers come from torch's host allocator, which reuses each one once its copy has ended. The batch
    itself is always new memory, so it stays as it is for as long as the user holds it.
    """

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.stream = torch.cuda.Stream(device)

    def produce(self, source: Iterator[tuple[Any, Any]], copying: bool) -> Iterator[tuple[Any, Any, Any]]:
        """Call this on the consumer's thread, and iterate on the producer's. It adds an event to each item."""
        self.stream.wait_stream(torch.cuda.current_stream(self.device))  # a GPU cache may still be filling
        return self._produce(source, copying)

    def hand_over(self, batch: Any, event: Any) -> None:
        """On the consumer's thread: its stream waits for the batch, whose memory then waits for that stream."""
        current = torch.cuda.current_stream(self.device)
        current.wait_event(event)
        found, seen = leaves(batch), set()
        for leaf in found:
            if not isinstance(leaf, (Tensor, type, ModuleType)) and hasattr(leaf, "__dict__") and id(leaf) not in seen:
                seen.add(id(leaf))
                found += leaves(dict(vars(leaf)))  # a batch may be of the user's own class
            if isinstance(leaf, Tensor) and leaf.device == self.device and leaf.layout == torch.strided:
                as_plain_tensor(leaf).record_stream(current)

    def _produce(self, source: Iterator[tuple[Any, Any]], copying: bool) -> Iterator[tuple[Any, Any, Any]]:
        while True:
            with torch.cuda.stream(self.stream):
                item = next(source, None)
                if item is None:
                    return
                batch = map_leaves(self._copy, item[0], unchanged) if copying else item[0]
                event = self.stream.record_event()
            yield batch, item[1], event
            del item, batch

    def _copy(self, leaf: Any) -> Any:
        if not isinstance(leaf, Tensor) or not leaf.is_cpu or leaf.layout != torch.strided:
            return leaf  # the consumer moves what is left
        return wrap_as_subclass(
            as_plain_tensor(leaf).pin_memory().to(self.device, non_blocking=True), type(leaf), vars(leaf)
        )
