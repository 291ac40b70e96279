"""The tables that kernels/_step.py reads. Each is cached by its contents, so none can go stale."""

from __future__ import annotations

import functools
import math
from array import array
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fastcore._backends.schedule import Schedule
from fastcore._ops.launch import capturing
from fastcore._ops.memory import in_memory
from fastcore._ops.select import extension
from fastcore._ops.step.spec import DTYPES, PLAIN_TENSOR_TYPES, Group, State

BLOCK = 1024  # eight elements for each thread of four warps: at least one 128-bit load of any dtype

_captured: list[Tensor] = []  # kept alive, since a CUDA graph reads its tables on every replay

Tables = tuple[bytes, bytes, list[Tensor], list[Tensor]]


def collect(groups: list[Group], state: State, device: torch.device) -> Tables | None:
    """Walk the optimizer's tensors. Returns None unless the kernels can treat them all as flat arrays.

    Otherwise it returns the rows for `table`, each row's dtype and length for `blocks`, the tensors that the step
    writes, and the gradients.
    """
    if native := extension():
        return native.step_tables(groups, state, device.index if device.type == "cuda" else -1)
    return _tables(groups, state, device)


def _tables(groups: list[Group], state: State, device: torch.device) -> Tables | None:
    rows, sizes = array("q"), array("q")
    written, grads = [], []
    for index, group in enumerate(groups):
        for param in group.params:
            if param.grad is None:
                continue
            if (grad := in_memory(param.grad)) is not param.grad:
                param.grad = grad
            entries = state.get(param, {})
            tensors: list[Any] = [param, grad, *(entries.get(key) for key in group.moments)]
            step_count: list[Any] = [entries.get("step")] * group.adam
            if not _are_flat_arrays(tensors, step_count, device):
                return None
            rows.extend([t.data_ptr() for t in tensors] + [0] * (5 - len(tensors)))
            fresh = not group.adam and bool(group.dampening) and "fresh" in entries
            rows.extend((step_count[0].data_ptr() if step_count else 0, param.numel(), index, fresh))
            sizes.extend((DTYPES.index(param.dtype), param.numel()))
            written += [param, *tensors[2:], *step_count]
            grads.append(grad)
    return rows.tobytes(), sizes.tobytes(), written, grads


def _are_flat_arrays(tensors: list[Any], step_count: list[Any], device: torch.device) -> bool:
    param = tensors[0]
    if any(
        type(t) not in PLAIN_TENSOR_TYPES or t.layout != torch.strided or t.device != device
        for t in tensors + step_count
    ):
        return False
    if param.dtype not in DTYPES or any((t.dtype, t.numel()) != (torch.float32, 1) for t in step_count):
        return False
    order = sorted(range(param.dim()), key=param.stride, reverse=True)
    return all((t.dtype, t.shape) == (param.dtype, param.shape) and t.permute(order).is_contiguous() for t in tensors)


def table(rows: bytes, device: torch.device) -> Tensor:
    """One int64 row per parameter, with the addresses of its tensors. kernels/_step.py lists the columns."""
    return _upload(_tensor, device, rows, torch.int64)


def settings(groups: list[Group], schedule: Schedule | None, max_norm: float, device: torch.device) -> Tensor:
    """The curve, `max_norm`, and one row per group, in fp64. As kernel arguments, Triton would round them to fp32."""
    values = array("d", schedule.curve if schedule else [0.0] * 8)
    values.append(max_norm)
    for index, group in enumerate(groups):
        rate = schedule.bases[index] if schedule else group.lr
        if isinstance(rate, Tensor) and rate.device == device and rate.dtype in (torch.float32, torch.float64):
            values.extend((0.0, rate.data_ptr(), rate.dtype == torch.float64))  # an address is exact in fp64
        else:
            values.extend((float(rate), 0.0, 0.0))
        beta1, beta2, decay = float(group.beta1), float(group.beta2), float(group.weight_decay)
        values.extend((beta1, beta2, math.log(max(beta1, 1e-300)), math.log(max(beta2, 1e-300)), group.eps))
        values.extend((-1.0 if group.maximize else 1.0, *((0.0, decay) if group.decoupled else (decay, 0.0))))
        values.extend((1 - (beta1 if group.adam else group.dampening), group.nesterov))
    return _upload(_tensor, device, values.tobytes(), torch.float64)


def blocks(sizes: bytes, device: torch.device) -> list[tuple[torch.dtype, Tensor]]:
    """Per dtype, a (programs, 2) tensor: each program's row in `table`, and its block within that row's tensor."""
    return [(DTYPES[code], _upload(_blocks, device, sizes, code)) for code in _dtype_codes(sizes)]


def keep_if_captured(*tensors: Tensor) -> None:
    if capturing(tensors[0].device):
        _captured.extend(tensors)


@functools.lru_cache(maxsize=32)
def _dtype_codes(sizes: bytes) -> list[int]:
    pairs = array("q", sizes)
    return sorted({code for code, length in zip(pairs[::2], pairs[1::2], strict=True) if length})


def _tensor(contents: bytes, dtype: torch.dtype) -> Tensor:
    return torch.frombuffer(bytearray(contents), dtype=dtype)


def _blocks(sizes: bytes, code: int) -> Tensor:
    codes, lengths = _tensor(sizes, torch.int64).view(-1, 2).unbind(1)
    counts = (lengths + BLOCK - 1) // BLOCK * (codes == code)
    owners, firsts = torch.repeat_interleave(counts), (counts.cumsum(0) - counts).repeat_interleave(counts)
    return torch.stack([owners, torch.arange(len(owners), device="cpu") - firsts], dim=1).int()


def _upload(build: Callable[..., Tensor], device: torch.device, *contents: Any) -> Tensor:
    """`build(*contents)` on the device, without a sync."""
    if not capturing(device):
        stream = torch.cuda.current_stream(device).cuda_stream if device.type == "cuda" else None
        return _cached(build, device, stream, *contents)
    pinned = build(*contents).pin_memory()
    uploaded = pinned.to(device, non_blocking=True)
    keep_if_captured(uploaded, pinned)
    return uploaded


@functools.lru_cache(maxsize=32)
def _cached(build: Callable[..., Tensor], device: torch.device, stream: int | None, *contents: Any) -> Tensor:
    built = build(*contents)
    return built.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else built
