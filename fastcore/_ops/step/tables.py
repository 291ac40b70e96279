"""The tables that kernels/_step.py reads. Each is cached by its contents, so none can go stale."""

from __future__ import annotations

import functools
import math
from array import array
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fastcore._ops.launch import capturing, current_stream
from fastcore._ops.memory import in_memory
from fastcore._ops.select import extension
from fastcore._ops.step.overlap import has_overlaps
from fastcore._ops.step.schedule import Schedule
from fastcore._ops.step.spec import DTYPES, PLAIN_TENSOR_TYPES, Group, State

BLOCK = 1024  # eight elements for each thread of four warps: at least one 128-bit load of any dtype

_captured: list[Tensor] = []  # kept alive, since a CUDA graph reads its tables on every replay

Tables = tuple[bytes, bytes, list[Tensor], list[Tensor]]


def collect(groups: list[Group], state: State, device: torch.device) -> Tables | None:
    """Walk the optimizer's tensors. Returns None unless the kernels can treat them all as flat arrays, at once.

    Otherwise it returns the rows for `table`, each row's dtype and length for `blocks`, the tensors that the step
    writes, and the gradients.
    """
    if native := extension():
        return native.step_tables(groups, state, device.index if device.type == "cuda" else -1)
    return _tables(groups, state, device)


def _tables(groups: list[Group], state: State, device: torch.device) -> Tables | None:
    if has_overlaps([param for group in groups for param in group.params if param.grad is not None]):
        return None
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


class Uploads:
    """Puts one step's tables on the current device, without a sync."""

    def __init__(self, device: torch.device) -> None:
        self.device, self.is_captured, self.stream = device, capturing(device), current_stream(device)

    def table(self, rows: bytes) -> Tensor:
        """One int64 row per parameter, with the addresses of its tensors. kernels/_step.py lists the columns."""
        return self._upload(_tensor, rows, torch.int64)

    def settings(self, groups: list[Group], schedule: Schedule | None, max_norm: float) -> Tensor:
        """The curve, `max_norm`, and one row per group, in fp64. Triton would round kernel arguments to fp32."""
        values = array("d", schedule.curve if schedule else [0.0] * 8)
        values.append(max_norm)
        for index, group in enumerate(groups):
            rate = schedule.bases[index] if schedule else group.lr
            if isinstance(rate, Tensor) and rate.device == self.device and rate.dtype in (torch.float32, torch.float64):
                values.extend((0.0, rate.data_ptr(), rate.dtype == torch.float64))  # an address is exact in fp64
            else:
                values.extend((float(rate), 0.0, 0.0))
            beta1, beta2, decay = float(group.beta1), float(group.beta2), float(group.weight_decay)
            values.extend((beta1, beta2, math.log(max(beta1, 1e-300)), math.log(max(beta2, 1e-300)), group.eps))
            values.extend((-1.0 if group.maximize else 1.0, *((0.0, decay) if group.decoupled else (decay, 0.0))))
            values.extend((1 - (beta1 if group.adam else group.dampening), group.nesterov))
        return self._upload(_tensor, values.tobytes(), torch.float64)

    def blocks(self, sizes: bytes) -> list[tuple[torch.dtype, int, Tensor]]:
        """Per dtype, the number of programs, and each one's row in `table` and its block within that row's tensor."""
        uploaded = ((DTYPES[code], self._upload(_blocks, sizes, code)) for code in _dtype_codes(sizes))
        return [(dtype, blocks.shape[0], blocks) for dtype, blocks in uploaded]

    def keep_if_captured(self, *tensors: Tensor) -> None:
        if self.is_captured:
            _captured.extend(tensors)

    def _upload(self, build: Callable[..., Tensor], *contents: Any) -> Tensor:
        if not self.is_captured:
            return _cached(build, self.device, self.stream, *contents)
        pinned = build(*contents).pin_memory()
        uploaded = pinned.to(self.device, non_blocking=True)
        self.keep_if_captured(uploaded, pinned)
        return uploaded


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


@functools.lru_cache(maxsize=32)
def _cached(build: Callable[..., Tensor], device: torch.device, stream: int | None, *contents: Any) -> Tensor:
    built = build(*contents)
    return built.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else built
