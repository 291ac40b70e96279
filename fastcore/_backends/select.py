"""Where older pickles look for the classes of `fastcore.backend`."""

from fastcore._ops.errors import BackendError, BackendWarning
from fastcore._ops.select import Choice

__all__ = ["BackendError", "BackendWarning", "Choice"]
