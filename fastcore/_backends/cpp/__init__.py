"""Calls into the C++ extension."""

import os

from torch import Tensor

# By its full name, so that a missing extension is reported as that and not as a circular import.
import fastcore._C as _C
from fastcore._backends.select import BackendError

if _name := os.environ.get("FASTCORE_ISA"):
    if _name not in _C.supported_isas():
        raise BackendError(f"FASTCORE_ISA is {_name!r}, but this CPU runs only {', '.join(_C.supported_isas())}")
    _C.set_isa(_name)


def unreadable(tensor: Tensor) -> bool:
    """Whether its memory is not simply its values, which DLPack does not show.

    `z.conj().imag` is negated lazily, one from `torch.frombuffer` may start in the middle of an element, and autograd
    hands out gradients of zeros that have no memory.
    """
    address = tensor.data_ptr()
    return tensor.is_neg() or (address % tensor.itemsize != 0 if address else tensor._is_zerotensor())


def aligned(tensor: Tensor) -> Tensor:
    """The tensor, or a copy if its memory cannot be read as it lies."""
    return tensor.detach().clone() if unreadable(tensor) else tensor
