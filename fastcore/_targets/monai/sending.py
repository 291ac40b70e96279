"""How a loader's worker sends a MetaTensor to the training process.

Each tensor crosses in shared memory of its own, which takes a connection between the processes to open. A batch's
metadata holds dozens of tiny ones, so those go inside the message. Labels cross as bytes, and are widened on arrival.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from monai.data import MetaTensor
from torch import Tensor
from torch.utils.data import get_worker_info

from fastcore._lazy import executor
from fastcore._lazy.compact import once_per_object
from fastcore._ops.narrow import narrowest
from fastcore._targets.target import Observer, Reporter
from fastcore._tree import as_plain_tensor, map_leaves, wrap_as_subclass

_TINY = 1 << 14  # bytes
_NARROWED = 1 << 20  # bytes from which fewer pages of shared memory repay the two conversions
_NUMPY_DTYPES = {torch.bool, torch.uint8, torch.int16, torch.int32, torch.int64, torch.float32, torch.float64}


class _Send(Observer):
    part = "loaders"

    def intercept(self, reporter: Reporter, /, meta_tensor: Any) -> Any:
        values = as_plain_tensor(meta_tensor)
        if type(meta_tensor) is not MetaTensor or not get_worker_info() or not values.is_cpu or values.requires_grad:
            return self.original(meta_tensor)
        is_narrowed = values.nbytes >= _NARROWED and values.is_contiguous() and not values.is_shared()
        sent = narrowest(values) if is_narrowed else values
        attributes = map_leaves(once_per_object(_inline), vars(meta_tensor))
        return _received, (*self.original(wrap_as_subclass(sent, MetaTensor, attributes)), values.dtype)


class _Inline:
    """A tensor that is pickled with its values."""

    def __init__(self, tensor: Tensor) -> None:
        self.values = tensor.numpy()

    def __reduce__(self) -> Any:
        return _from_numpy, (self.values,)


def _inline(value: Any) -> Any:
    is_plain = type(value) is Tensor and value.is_cpu and value.layout == torch.strided and not value.requires_grad
    return _Inline(value) if is_plain and value.dtype in _NUMPY_DTYPES and value.nbytes <= _TINY else value


def _from_numpy(values: np.ndarray) -> Tensor:
    return torch.asarray(values, device="cpu", copy=True)


def _received(rebuild: Callable[..., Tensor], arguments: tuple[Any, ...], dtype: torch.dtype) -> Tensor:
    sent = rebuild(*arguments)
    if (values := as_plain_tensor(sent)).dtype == dtype:
        return sent
    return wrap_as_subclass(executor.allocate(values.shape, dtype, values.device).copy_(values), MetaTensor, vars(sent))


_Send("monai.data:reduce_meta_tensor")
