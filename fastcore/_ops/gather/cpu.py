"""The gather in csrc/gather.cpp: one call for one key of a batch."""

from collections.abc import Sequence

from torch import Tensor

from fastcore._ops.extension import _C
from fastcore._ops.gather.spec import Plan
from fastcore._ops.gather.tables import tables
from fastcore._ops.memory import is_unreadable
from fastcore._ops.select import implementation, threads


def gather(plans: Sequence[Plan], out: Tensor) -> None:
    if any(is_unreadable(plan.source) for plan in plans):  # a copy would not have the strides that the plan is for
        implementation("gather", "reference").gather(plans, out)
        return
    _C.gather([plan.source for plan in plans], *tables(plans, out.shape[1]), out, False, threads())
