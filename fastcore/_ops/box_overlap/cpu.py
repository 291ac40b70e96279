"""The overlaps in csrc/box_overlap.cpp. The arguments are those of reference.py."""

from torch import Tensor

from fastcore._ops.box_overlap.spec import bad_boxes
from fastcore._ops.extension import _C
from fastcore._ops.memory import readable
from fastcore._ops.select import threads


def overlap(first: Tensor, second: Tensor, measure: int, paired: bool) -> Tensor:
    batch, count, _ = first.shape
    values = first.new_empty((batch, count, 1 if paired else second.shape[1]))
    faults = _C.box_overlap(readable(first), readable(second), measure, paired, values, None, threads())
    if faults and values.numel():
        raise bad_boxes(bool(faults & 1))
    return values


def gradient(first: Tensor, second: Tensor, measure: int, paired: bool, upstream: Tensor) -> Tensor:
    result = first.new_empty(first.shape)
    _C.box_overlap(readable(first), readable(second), measure, paired, readable(upstream), result, threads())
    return result
