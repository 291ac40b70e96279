"""MONAI's `Invertd`, bound at import, and the private test by which a transform knows a record as its own."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from monai.transforms.post.dictionary import Invertd

__all__ = ["Invertd", "is_record_of"]


def is_record_of(transform: Any, record: Mapping[Any, Any]) -> bool:
    """Whether the transform would undo this entry of `applied_operations`."""
    return transform.tracing and transform._transforms_match(record)
