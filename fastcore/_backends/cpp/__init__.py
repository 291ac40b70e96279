"""Calls into the C++ extension."""

import os

# By its full name, so that a missing extension is reported as that and not as a circular import.
import fastcore._C as _C
from fastcore._backends.select import BackendError

if _name := os.environ.get("FASTCORE_ISA"):
    if _name not in _C.supported_isas():
        raise BackendError(f"FASTCORE_ISA is {_name!r}, but this CPU runs only {', '.join(_C.supported_isas())}")
    _C.set_isa(_name)
