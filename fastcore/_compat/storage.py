"""What torch knows, in private, about a tensor's memory."""

from __future__ import annotations

import math
import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

# Within this context, an op on a subclass such as MetaTensor does not call its `__torch_function__`.
without_subclass_dispatch = torch._C.DisableTorchFunctionSubclass


def empty_in_shared_memory(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """As torch's collation allocates in a worker, so that the batch reaches the main process without a copy."""
    memory = torch.UntypedStorage._new_shared(math.prod(shape) * dtype.itemsize)
    return torch.empty(0, dtype=dtype).set_(memory).view(shape)


def write_counts(values: Sequence[object]) -> list[int]:
    """How often torch has written to each tensor among the values. Writes through NumPy go uncounted."""
    with without_subclass_dispatch():
        return [value._version for value in values if isinstance(value, Tensor) and not value.is_inference()]


CAN_RECYCLE = hasattr(torch.UntypedStorage, "_swap_data_ptr_") and not hasattr(torch.UntypedStorage, "__del__")


def recycle_when_freed(storage: torch.UntypedStorage, keep: Callable[[torch.UntypedStorage], None]) -> None:
    """Once nothing uses the storage, move its memory to a new one, and pass that to `keep`.

    A weak reference would hear of it too late, and torch does not share or save a subclass as it does a storage.
    """
    vars(storage)["_fastcore_keep"] = keep
    if not hasattr(torch.UntypedStorage, "__del__"):
        torch.UntypedStorage.__del__ = _recycle  # type: ignore[attr-defined]


def _recycle(storage: Any, is_exiting: Callable[[], bool] = sys.is_finalizing) -> None:
    if (keep := getattr(storage, "_fastcore_keep", None)) and not is_exiting():
        heir: Any = torch.UntypedStorage(0, device="cpu")
        heir._swap_data_ptr_(storage)
        keep(heir)
