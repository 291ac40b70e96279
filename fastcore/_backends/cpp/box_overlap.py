"""The overlaps in csrc/box_overlap.cpp. The arguments are those of reference/box_overlap.py."""

from torch import Tensor

from fastcore._backends.box_overlap import bad_boxes
from fastcore._backends.cpp import _C, aligned
from fastcore._backends.select import threads


def overlap(first: Tensor, second: Tensor, measure: int, paired: bool) -> Tensor:
    batch, count, _ = first.shape
    values = first.new_empty((batch, count, 1 if paired else second.shape[1]))
    faults = _C.box_overlap(aligned(first), aligned(second), measure, paired, values, None, threads())
    if faults and values.numel():
        raise bad_boxes(bool(faults & 1))
    return values


def gradient(first: Tensor, second: Tensor, measure: int, paired: bool, upstream: Tensor) -> Tensor:
    result = first.new_empty(first.shape)
    _C.box_overlap(aligned(first), aligned(second), measure, paired, aligned(upstream), result, threads())
    return result
