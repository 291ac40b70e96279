"""The attributes in which a MetaTensor keeps its metadata. Setting them directly spares a copy for each transform."""

from __future__ import annotations

import functools
from typing import Any

import torch
from monai.data.meta_tensor import MetaTensor

META, APPLIED_OPERATIONS, PENDING_OPERATIONS = "_meta", "_applied_operations", "_pending_operations"
IS_BATCH, SPATIAL_NDIM = "_is_batch", "_spatial_ndim"


@functools.cache
def default_attributes(ndim: int) -> dict[str, Any]:
    """Those of a new MetaTensor with that many axes. The result is shared, so copy what you change."""
    return vars(MetaTensor(torch.empty((0,) * ndim)))
