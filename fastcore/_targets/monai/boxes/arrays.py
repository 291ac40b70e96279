"""Converts users' tensors, NumPy arrays and lists to plain tensors, and results back."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fastcore._compat.tracing import is_plain_eager

Array = Tensor | np.ndarray | Sequence[Any]

_FLOATS = (torch.float32, torch.float64)
_NEEDS_FLOAT64 = (torch.float64, torch.int32, torch.int64, torch.uint32, torch.uint64)


def to_tensor(given: Array, name: str) -> Tensor:
    """A plain tensor, which may share memory with `given`. `name` is for error messages."""
    if type(given) is not Tensor:
        given = _convert_to_tensor(given, name)
    if given.is_complex() or given.layout is not torch.strided:
        raise TypeError(f"{name} must be a dense array of real numbers; got {given.layout} {given.dtype}")
    return given


def _convert_to_tensor(given: Array, name: str) -> Tensor:
    if isinstance(given, Tensor):
        return given.as_tensor() if hasattr(given, "as_tensor") else given
    if isinstance(given, np.ndarray) and torch.compiler.is_compiling():
        return torch.from_numpy(given)
    if _is_tensor_list(given):
        return torch.stack([to_tensor(part, name) for part in given])
    try:
        array = np.asarray(given)
    except ValueError as error:
        raise ValueError(f"{name} must have rows of one length: {error}") from None
    if array.dtype.kind not in "biuf" or array.itemsize > 8:
        raise TypeError(
            f"{name} must hold real numbers of at most 64 bits; got {type(given).__name__} of {array.dtype}"
        )
    shareable = array.flags.writeable and array.flags.aligned and array.dtype.isnative
    if not shareable or any(
        stride < 0 or stride % array.itemsize for stride in array.strides
    ):  # torch cannot share these
        array = np.array(array, array.dtype.newbyteorder("="), order="C")
    return torch.from_numpy(array)


def _is_tensor_list(given: Array) -> bool:
    return isinstance(given, (list, tuple)) and len(given) > 0 and all(isinstance(part, Tensor) for part in given)


def to_boxes(given: Array, name: str, empty_width: int = 4) -> Tensor:
    """Like `to_tensor`, but check for 4 or 6 columns. An empty list becomes (0, `empty_width`)."""
    found = to_tensor(given, name)
    if found.dim() and found.shape[-1] in (4, 6):
        return found
    if found.shape == (0,):
        return found.reshape(0, empty_width)
    raise ValueError(f"{name} must have shape (..., 4) in 2D or (..., 6) in 3D; got {tuple(found.shape)}")


def is_plain_float(given: Any) -> bool:
    """Whether it is a float32 or float64 CPU tensor that C++ may read as it is, with no gradient to record."""
    if type(given) is not Tensor or not given.is_cpu or given.requires_grad or not is_plain_eager(given):
        return False
    return given.layout is torch.strided and given.dtype in _FLOATS


def to_exact_float(values: Tensor) -> Tensor:
    """Cast to float32, or to float64 if the dtype needs that much precision."""
    return cast(values, torch.float64 if values.dtype in _NEEDS_FLOAT64 else torch.float32)


def cast(values: Tensor, dtype: torch.dtype) -> Tensor:
    return values if values.dtype is dtype else values.to(dtype)  # `to` takes a microsecond to do nothing


def float_dtype(values: Tensor, given: Array) -> torch.dtype:
    """The dtype of a result with fractions: the one that true division would give in torch or NumPy."""
    if values.is_floating_point():
        return values.dtype
    return torch.get_default_dtype() if isinstance(given, Tensor) or _is_tensor_list(given) else torch.float64


def checked_cast(result: Tensor, dtype: torch.dtype) -> Tensor:
    """Cast back to the input's dtype. Overflow raises, unless checking would need a GPU sync or a graph break."""
    if result.dtype is dtype:
        return result
    if dtype is not torch.bool and result.numel() and result.is_cpu and is_plain_eager(result):
        limits = torch.finfo(dtype) if dtype.is_floating_point else torch.iinfo(dtype)
        low, high = map(float, result.detach().aminmax())
        if low < limits.min or high > limits.max:
            raise ValueError(f"the result runs from {low:g} to {high:g}, which {dtype} cannot hold; use float32 boxes")
    return result.to(dtype)


def wrap_like(result: Tensor, given: Array) -> Any:
    """Return the result as the kind of object that was given: a tensor, a MetaTensor, or else a NumPy array."""
    if type(given) is Tensor or _is_tensor_list(given):
        return result
    if not isinstance(given, Tensor):
        return result.detach().cpu().numpy()
    return type(given)(result).copy_meta_from(given) if hasattr(given, "as_tensor") else result  # type: ignore[attr-defined]
