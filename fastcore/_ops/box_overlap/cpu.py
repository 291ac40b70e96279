"""The overlaps in csrc/box_overlap.cpp. The arguments are those of reference.py."""

from torch import Tensor

from fastcore._ops.box_overlap.spec import invalid_boxes_error
from fastcore._ops.extension import _C
from fastcore._ops.memory import readable
from fastcore._ops.select import threads


def overlap(first: Tensor, second: Tensor, measure: int, paired: bool) -> Tensor:
    """It also takes boxes without a batch axis, and then returns (N, M) values, or (N,) if `paired`."""
    *rows, _ = first.shape
    columns = (1,) * (len(rows) - 1) if paired else (second.shape[-2],)
    values = first.new_empty((*rows, *columns))
    errors = _C.box_overlap(readable(first), readable(second), measure, paired, values, None, threads())
    if errors and values.numel():
        raise invalid_boxes_error(bool(errors & 1))
    return values


def gradient(first: Tensor, second: Tensor, measure: int, paired: bool, grad_output: Tensor) -> Tensor:
    result = first.new_empty(first.shape)
    _C.box_overlap(readable(first), readable(second), measure, paired, readable(grad_output), result, threads())
    return result
