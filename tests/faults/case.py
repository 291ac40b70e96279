"""How the fault tests call an op."""

from collections.abc import Callable
from typing import NamedTuple


class FaultCase(NamedTuple):
    inputs: Callable  # makes a list of float32 tensors from a length
    run: Callable  # gives a list of tensors, and changes no input
    large: int  # a length that the op spreads over threads, if it uses any
