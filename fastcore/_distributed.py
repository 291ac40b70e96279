"""Queries and collectives on torch's default process group. Without a group, they act as in a group of one."""

from __future__ import annotations

import io
from typing import Any

import torch
import torch.distributed as dist


def in_group() -> bool:
    return dist.is_available() and dist.is_initialized()


def get_rank() -> int:
    return dist.get_rank() if in_group() else 0


def get_world_size() -> int:
    return dist.get_world_size() if in_group() else 1


def collective_device_type() -> str:
    """The type of device on which to communicate: ``"cpu"`` if the group has a backend for it."""
    # `get_backend()` says only "undefined" if `init_process_group` chose. The configuration is "cpu:gloo,cuda:nccl".
    types = [pair.partition(":")[0] for pair in dist.get_backend_config().split(",")]
    return "cpu" if "cpu" in types else types[0]


def all_gather_values(value: Any, device_index: int | None = None) -> list[Any]:
    """Collect one value from every rank of the default process group. Every rank must call it.

    Unlike ``torch.distributed.all_gather_object``, it never unpickles arbitrary objects.

    Args:
        value: ``None``, a Python number or string, a tensor of any shape, or lists, tuples and dicts of those.
            Each rank may pass a different kind. A view of a tensor sends its whole storage.
        device_index: the GPU to communicate on if the group has no CPU backend. By default, the current one.

    Returns:
        The ranks' values, in rank order, with tensors on the CPU. With one process, ``[value]``, unchanged.

    Example:
        >>> from fastcore.training import all_gather_values
        >>> all_gather_values({"cases": 3})
        [{'cases': 3}]
    """
    if get_world_size() == 1:
        return [value]
    device = torch.device(collective_device_type())
    if device.type != "cpu":
        index = torch.get_device_module(device).current_device() if device_index is None else device_index
        device = torch.device(device.type, index)
    torch.save(value, buffer := io.BytesIO())
    payload = torch.frombuffer(bytearray(buffer.getvalue()), dtype=torch.uint8).to(device)
    sizes = [int(size) for size in _all_gather(torch.tensor([len(payload)]).to(device))]
    padded = _all_gather(torch.nn.functional.pad(payload, (0, max(sizes) - len(payload))))
    streams = (io.BytesIO(part[:size].cpu().numpy().tobytes()) for part, size in zip(padded, sizes, strict=True))
    return [torch.load(stream, map_location="cpu", weights_only=True) for stream in streams]


def _all_gather(tensor: torch.Tensor) -> list[torch.Tensor]:
    parts = [torch.empty_like(tensor) for _ in range(get_world_size())]
    dist.all_gather(parts, tensor)
    return parts
