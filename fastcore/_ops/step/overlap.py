"""Finds the parameters that are listed twice or share memory. Updating those at the same time would be a race."""

from __future__ import annotations

from collections import Counter, defaultdict

import torch
from torch import Tensor

from fastcore._ops.step.spec import PLAIN_TENSOR_TYPES


def has_overlaps(params: list[Tensor]) -> bool:
    return len(set(_regions(params))) < len(params)


def disjoint_parts(params: list[Tensor]) -> list[list[Tensor]]:
    """Split a list so that no two parameters of a part overlap, and those that overlap keep their order."""
    parts: dict[int, list[Tensor]] = defaultdict(list)
    seen: Counter[int] = Counter()
    for param, region in zip(params, _regions(params), strict=True):
        parts[seen[region]].append(param)
        seen[region] += 1
    return list(parts.values())


def _regions(params: list[Tensor]) -> list[int]:
    """A number for each parameter, which it shares with itself and with those whose address ranges reach into its."""
    regions = {id(param): id(param) for param in params}
    spans = defaultdict(list)
    for param in params:
        if type(param) in PLAIN_TENSOR_TYPES and param.layout == torch.strided and (start := param.data_ptr()):
            last = sum((length - 1) * stride for length, stride in zip(param.shape, param.stride(), strict=True))
            spans[param.device].append((start, start + (last + 1) * param.itemsize, id(param)))
    for on_device in spans.values():
        region = end = 0
        for start, stop, key in sorted(on_device):
            region = region if start < end else key
            regions[key], end = region, max(end, stop)
    return [regions[id(param)] for param in params]
