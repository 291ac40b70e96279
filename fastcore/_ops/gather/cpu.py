"""The gather in csrc/gather.cpp: one call for all plans, with torch's threads spread over them."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fastcore._ops.extension import _C
from fastcore._ops.gather.spec import Box, Plan
from fastcore._ops.gather.tables import output_list, tables
from fastcore._ops.select import threads


def gather(plans: Sequence[Plan], outs: Tensor | Sequence[Tensor]) -> None:
    _C.gather(tables(plans, outs), output_list(outs), False, threads())


def statistics(plans: Sequence[Plan], nonzero: bool) -> list[Tensor]:
    channels = [plan.source.shape[0] for plan in plans]
    out = torch.empty((sum(channels), 5), dtype=torch.float64, device="cpu")
    _C.gather_statistics(tables(plans, None), nonzero, out, threads())
    return [out] if len(plans) == 1 else list(out.split_with_sizes(channels))


def bounding_box(plan: Plan) -> Box | None:
    return _C.gather_bounding_box(tables([plan], None), threads())


def gather_labels(plan: Plan, out: Tensor) -> None:
    _C.gather(tables([plan], [out], labels=True), output_list(out), True, threads())
