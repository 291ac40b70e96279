"""Recognises the errors that mean a lack of memory."""

from __future__ import annotations

import torch

# On the host, torch, C++ and the system raise general errors, which only their text tells apart.
_SIGNS = ("can't allocate memory", "not enough memory", "bad_alloc", "can't start new thread", "Cannot allocate memory")


def is_out_of_memory(error: BaseException | None, or_on_host: bool = False) -> bool:
    """Whether a GPU ran out. It follows the causes, since MONAI wraps a transform's error in others."""
    if error is None:
        return False
    has_sign = isinstance(error, (RuntimeError, OSError)) and any(sign in str(error) for sign in _SIGNS)
    if isinstance(error, torch.OutOfMemoryError) or (or_on_host and (has_sign or isinstance(error, MemoryError))):
        return True
    return is_out_of_memory(error.__cause__, or_on_host)
