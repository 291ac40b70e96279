"""What torch knows, in private, about a tensor's memory."""

from __future__ import annotations

import math
from collections.abc import Sequence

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
