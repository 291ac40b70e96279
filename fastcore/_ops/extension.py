"""The C++ extension, as `_C`. Importing this module raises ImportError if it was not built."""

import os

import torch  # noqa: F401  # it brings libgomp, which a machine without a compiler may lack

# By its full name, so that a missing extension is reported as that and not as a circular import.
import fastcore._C as _C
from fastcore._ops.errors import BackendError

__all__ = ["_C"]

if _name := os.environ.get("FASTCORE_ISA"):
    if _name not in _C.supported_isas():
        raise BackendError(f"FASTCORE_ISA is {_name!r}, but this CPU runs only {', '.join(_C.supported_isas())}")
    _C.set_isa(_name)
