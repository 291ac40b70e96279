"""The private test by which one of MONAI's transforms knows a record as its own."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from monai.utils import TraceKeys

from fastcore._compat.releases import SINCE_1_6_0


def is_record_of(transform: Any, record: Mapping[Any, Any]) -> bool:
    """Whether the transform would undo this entry of `applied_operations`."""
    if not SINCE_1_6_0:
        return transform.tracing and record.get(TraceKeys.ID) in (id(transform), TraceKeys.NONE)
    return transform.tracing and transform._transforms_match(record)
