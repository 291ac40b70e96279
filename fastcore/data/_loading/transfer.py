"""Copies batches to a device."""

from __future__ import annotations

from collections.abc import Iterator
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from fastcore._tree import as_plain_tensor, leaves, map_leaves, unchanged, wrap_as_subclass


def to_device(batch: Any, device: torch.device) -> Any:
    """The batch with each tensor, and anything else with a `to` method, on the device."""
    return map_leaves(lambda leaf: leaf.to(device) if hasattr(leaf, "to") else leaf, batch, unchanged)


class SideStream:
    """Makes and copies batches on a CUDA stream of their own, which overlaps with the model's.

    The pinned buffers come from torch's host allocator, which reuses each one once its copy has ended. The batch
    itself is always new memory, so it is never overwritten while the user holds it.
    """

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.stream = torch.cuda.Stream(device)

    def produce(self, source: Iterator[tuple[Any, Any]], copy_to_gpu: bool) -> Iterator[tuple[Any, Any, Any]]:
        """Call this on the consumer's thread, and iterate on the producer's. It appends a CUDA event to each item."""
        self.stream.wait_stream(torch.cuda.current_stream(self.device))  # a GPU cache may still be filling
        return self._produce(source, copy_to_gpu)

    def wait_for(self, batch: Any, event: Any) -> None:
        """Call this on the consumer's thread. Its stream waits for the event, and is recorded as using the batch."""
        current = torch.cuda.current_stream(self.device)
        current.wait_event(event)
        found, seen = leaves(batch), set()
        for leaf in found:
            if not isinstance(leaf, (Tensor, type, ModuleType)) and hasattr(leaf, "__dict__") and id(leaf) not in seen:
                seen.add(id(leaf))
                found += leaves(dict(vars(leaf)))  # a batch may be of the user's own class
            if isinstance(leaf, Tensor) and leaf.device == self.device and leaf.layout == torch.strided:
                as_plain_tensor(leaf).record_stream(current)

    def _produce(self, source: Iterator[tuple[Any, Any]], copy_to_gpu: bool) -> Iterator[tuple[Any, Any, Any]]:
        while True:
            with torch.cuda.stream(self.stream):
                item = next(source, None)
                if item is None:
                    return
                batch = map_leaves(self._copy, item[0], unchanged) if copy_to_gpu else item[0]
                event = self.stream.record_event()
            yield batch, item[1], event
            del item, batch

    def _copy(self, leaf: Any) -> Any:
        if not isinstance(leaf, Tensor) or not leaf.is_cpu or leaf.layout != torch.strided:
            return leaf  # the consumer moves what is left
        return wrap_as_subclass(
            as_plain_tensor(leaf).pin_memory().to(self.device, non_blocking=True), type(leaf), vars(leaf)
        )
