"""The private parts of nnU-Net's data loader."""

from __future__ import annotations

from typing import Any


def dataset_of(loader: Any) -> Any:
    """The object whose `load_case` an `nnUNetDataLoader` calls."""
    return loader._data
