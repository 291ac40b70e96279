"""Gives a result the type that MONAI's code would, since torch ops on a MetaTensor return a MetaTensor."""

from __future__ import annotations

from typing import Any

from monai.data import MetaTensor, get_track_meta
from torch import Tensor


def with_metadata_of(result: Tensor, *inputs: Any) -> Tensor:
    """`result` as a MetaTensor with the metadata of the first input that is one. Otherwise it is unchanged."""
    source = next((value for value in inputs if isinstance(value, MetaTensor)), None)
    if source is None or isinstance(result, MetaTensor) or not get_track_meta():
        return result
    return MetaTensor.update_meta([result.as_subclass(MetaTensor)], None, (source,), {})[0]
