"""The gather in csrc/gather.cpp: one call for one key of a batch."""

from collections.abc import Sequence

from torch import Tensor

from fastcore._backends.cpp import _C, unreadable
from fastcore._backends.gather import Plan, tables
from fastcore._backends.select import module, threads


def gather(plans: Sequence[Plan], out: Tensor) -> None:
    if any(unreadable(plan.source) for plan in plans):  # a copy would not have the strides that the plan is for
        module("gather", "reference").gather(plans, out)
        return
    _C.gather([plan.source for plan in plans], *tables(plans, out.shape[1]), out, False, threads())
