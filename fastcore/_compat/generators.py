"""The objects behind NumPy's and Python's random functions, which have no public names."""

from __future__ import annotations

import random
from typing import Any

import numpy as np
import torch


def global_generators() -> dict[str, Any]:
    """The generators that `torch.rand`, `np.random.rand` and `random.random` draw from."""
    return {"torch": torch.default_generator, "numpy": np.random.mtrand._rand, "python": random._inst}


def bit_generator_of(generator: np.random.RandomState | np.random.Generator) -> Any:
    """The source of a NumPy generator's bits, such as an `MT19937`."""
    return generator.bit_generator if isinstance(generator, np.random.Generator) else generator._bit_generator
