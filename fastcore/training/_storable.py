"""Converts a state to values that `torch.load` reads with `weights_only=True`, and back to their former types."""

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

from fastcore._compat.modules import layer_versions, set_layer_versions

_STORED_AS_IS = (type(None), bool, torch.Size, torch.dtype, torch.device)
_MAX_INT_BITS = 2040  # beyond 255 bytes, pickle uses an opcode that torch.load refuses
_TO_BUILTIN: dict[type, Callable[[Any], Any]] = {
    int: int,
    float: float,
    complex: complex,
    str: str.__str__,
    bytearray: bytearray,
    bytes: lambda value: bytes(value) or bytearray(),  # torch.load refuses the pickle of b""
}


class UnstorableError(TypeError):
    """A value can be stored only by pickling its class, which a checkpoint never does."""


class StorableConverter:
    """Converts nested values to built-in types and CPU tensors. Tied tensors stay tied.

    Call it with a value, and an expression that names the value in errors.

    Args:
        copy: make the result share no memory with the original.
        on_skip: if given, a mapping's unstorable entries are left out, and it is called with each one's name and value.
    """

    def __init__(self, copy: bool = True, on_skip: Callable[[str, Any], None] | None = None) -> None:
        self._copy, self._on_skip = copy, on_skip
        self._seen: dict[tuple[Any, ...], tuple[Tensor, Tensor]] = {}

    def __call__(self, value: Any, where: str) -> Any:
        if isinstance(value, _STORED_AS_IS):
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
        if isinstance(value, int) and value.bit_length() >= _MAX_INT_BITS:
            raise UnstorableError(f"{where} is an integer of {value.bit_length()} bits, which torch.load cannot read")
        for base, convert in _TO_BUILTIN.items():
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
        raise _unstorable_error(value, where)

    def _mapping(self, value: Mapping[Any, Any], where: str) -> dict[Any, Any]:
        result: Any = type(value)() if type(value) in (OrderedDict, Counter) else {}
        for key, item in value.items():
            try:
                result[self(key, f"a key of {where}")] = self(item, f"{where}[{key!r}]")
            except UnstorableError:
                if self._on_skip is None:
                    raise
                self._on_skip(f"{where}[{key!r}]", item)
        if isinstance(result, OrderedDict) and (versions := layer_versions(value)) is not None:
            set_layer_versions(result, self(versions, f"the layer versions of {where}"))
        return result

    def _tensor(self, value: Tensor, where: str) -> Tensor:
        if torch.nn.parameter.is_lazy(value):
            raise UnstorableError(f"{where} belongs to a lazy layer and has no values yet; run the model once first")
        if type(value).__torch_dispatch__ is not Tensor.__torch_dispatch__:  # such as DTensor, which only wraps data
            raise _unstorable_error(value, where)
        tensor = (value if type(value) is Tensor else value.as_subclass(Tensor)).detach()
        if tensor.layout != torch.strided or tensor.is_quantized or tensor.is_conj() or tensor.is_neg():
            return tensor.to("cpu", copy=self._copy)
        key = (tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride())
        if key not in self._seen:  # the original is kept alive too, or another tensor could get its address
            self._seen[key] = tensor, tensor.to("cpu", copy=self._copy)
        return self._seen[key][1]


def _unstorable_error(value: Any, where: str) -> UnstorableError:
    return UnstorableError(
        f"{where} is a {type(value).__name__}, which torch.load could read only by running code; a checkpoint holds "
        "tensors, arrays, numbers, text, and lists and dicts of them, so convert it or leave it out"
    )


def restore_types(saved: Any, current: Any) -> Any:
    """`saved`, with each converted value back in the type it has in `current`, and left-out entries from `current`."""
    if isinstance(current, enum.Enum):
        return type(current)(saved)
    if isinstance(current, np.ndarray) and isinstance(saved, Tensor):
        return saved.numpy()
    if isinstance(current, PurePath) and isinstance(saved, str):
        return type(current)(saved)
    if isinstance(current, dict) and isinstance(saved, dict):
        result = copy.copy(current)
        result.clear()
        left_out = [key for key in current if key not in saved and not _is_storable(current[key])]
        for key in (*saved, *left_out):
            result[key] = restore_types(saved[key], current.get(key)) if key in saved else current[key]
        return result
    if isinstance(current, deque) and isinstance(saved, list):
        return deque(saved, current.maxlen)
    if isinstance(current, (list, tuple)) and type(saved) in (list, tuple) and len(current) == len(saved):
        return getattr(type(current), "_make", type(saved))(map(restore_types, saved, current))
    return saved


def _is_storable(value: Any) -> bool:
    try:
        StorableConverter(copy=False)(value, "")
    except UnstorableError:
        return False
    return True
