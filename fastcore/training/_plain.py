"""Turns a state into values that plain `torch.load` reads, and back into what its owner expects."""

from __future__ import annotations

import copy
import enum
import os
from collections import Counter, OrderedDict, deque
from collections.abc import Callable, Mapping
from pathlib import PurePath
from typing import Any

import numpy as np
import torch
from torch import Tensor

_ATOMS = (type(None), bool, torch.Size, torch.dtype, torch.device)
_MOST_BITS = 2040  # beyond 255 bytes, pickle uses an opcode that torch.load refuses
_BASES: dict[type, Callable[[Any], Any]] = {
    int: int,
    float: float,
    complex: complex,
    str: str.__str__,
    bytearray: bytearray,
    bytes: lambda value: bytes(value) or bytearray(),  # torch.load refuses the pickle of b""
}


class Unstorable(TypeError):
    """Only a pickle of its class could hold the value."""


class Plain:
    """Converts nested values. Tensors move to the CPU, and those that were one tensor stay one.

    Args:
        copy: share no memory with the original.
        on_skip: if given, a mapping's unstorable entries are left out, and it gets each one's place and value.
    """

    def __init__(self, copy: bool = True, on_skip: Callable[[str, Any], None] | None = None) -> None:
        self._copy, self._on_skip = copy, on_skip
        self._seen: dict[tuple[Any, ...], tuple[Tensor, Tensor]] = {}

    def __call__(self, value: Any, where: str) -> Any:
        if isinstance(value, _ATOMS):
            return value
        if isinstance(value, Tensor):
            return self._tensor(value, where)
        if isinstance(value, enum.Enum):
            return self(value.value, where)
        if isinstance(value, (np.ndarray, np.generic)):
            if value.ndim and value.dtype.kind in "biufc":
                return torch.from_numpy(np.array(value, value.dtype.newbyteorder("="), order="C"))
            if not isinstance(listed := value.tolist(), np.generic):
                return self(listed, where)
        if isinstance(value, int) and value.bit_length() >= _MOST_BITS:
            raise Unstorable(f"{where} is an integer of {value.bit_length()} bits, which torch.load cannot read")
        for base, convert in _BASES.items():
            if isinstance(value, base):
                return convert(value)
        if isinstance(value, PurePath):
            return os.fspath(value)
        if isinstance(value, Mapping):
            return self._mapping(value, where)
        if isinstance(value, (list, tuple, range, deque, set, frozenset)):
            items = [self(item, f"{where}[{index}]") for index, item in enumerate(value)]
            if isinstance(value, (set, frozenset)):
                return set(items)
            return tuple(items) if isinstance(value, tuple) else items
        raise _unstorable(value, where)

    def _mapping(self, value: Mapping[Any, Any], where: str) -> dict[Any, Any]:
        result: Any = type(value)() if type(value) in (OrderedDict, Counter) else {}
        for key, item in value.items():
            try:
                result[self(key, f"a key of {where}")] = self(item, f"{where}[{key!r}]")
            except Unstorable:
                if self._on_skip is None:
                    raise
                self._on_skip(f"{where}[{key!r}]", item)
        if isinstance(result, OrderedDict) and hasattr(value, "_metadata"):  # the versions of a model's layers
            vars(result)["_metadata"] = self(value._metadata, f"{where}._metadata")
        return result

    def _tensor(self, value: Tensor, where: str) -> Tensor:
        if torch.nn.parameter.is_lazy(value):
            raise Unstorable(f"{where} belongs to a lazy layer and has no values yet; run the model once first")
        if type(value).__torch_dispatch__ is not Tensor.__torch_dispatch__:  # such as DTensor, which only wraps data
            raise _unstorable(value, where)
        bare = (value if type(value) is Tensor else value.as_subclass(Tensor)).detach()
        if bare.layout != torch.strided or bare.is_quantized or bare.is_conj() or bare.is_neg():
            return bare.to("cpu", copy=self._copy)
        key = (bare.device, bare.data_ptr(), bare.dtype, bare.shape, bare.stride())
        if key not in self._seen:  # the original is held too, or its address could be used again
            self._seen[key] = bare, bare.to("cpu", copy=self._copy)
        return self._seen[key][1]


def _unstorable(value: Any, where: str) -> Unstorable:
    return Unstorable(
        f"{where} is a {type(value).__name__}, which torch.load could read only by running code; a checkpoint holds "
        "tensors, arrays, numbers, text, and lists and dicts of them, so convert it or leave it out"
    )


def revived(saved: Any, live: Any) -> Any:
    """`saved`, with each converted value back in the class that it has in `live`, and with what was left out."""
    if isinstance(live, enum.Enum):
        return type(live)(saved)
    if isinstance(live, np.ndarray) and isinstance(saved, Tensor):
        return saved.numpy()
    if isinstance(live, PurePath) and isinstance(saved, str):
        return type(live)(saved)
    if isinstance(live, dict) and isinstance(saved, dict):
        result = copy.copy(live)
        result.clear()
        left_out = [key for key in live if key not in saved and not _is_storable(live[key])]
        for key in (*saved, *left_out):
            result[key] = revived(saved[key], live.get(key)) if key in saved else live[key]
        return result
    if isinstance(live, deque) and isinstance(saved, list):
        return deque(saved, live.maxlen)
    if isinstance(live, (list, tuple)) and type(saved) in (list, tuple) and len(live) == len(saved):
        return getattr(type(live), "_make", type(saved))(map(revived, saved, live))
    return saved


def _is_storable(value: Any) -> bool:
    try:
        Plain(copy=False)(value, "")
    except Unstorable:
        return False
    return True
