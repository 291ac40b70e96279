"""For a target that has only a compiled version on the CPU."""

import torch

from fastcore._ops.select import select_if_compiled
from fastcore._targets.target import Unsupported


def compiled_backend(op: str) -> str:
    if not (backend := select_if_compiled(op, torch.device("cpu"))):
        raise Unsupported("the compiled backend is not available")
    return backend
