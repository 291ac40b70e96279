"""The table of box formats, and the plans that follow from it."""

from __future__ import annotations

import math
from typing import NamedTuple

from fastcore._ops.box_convert.spec import Plan

Matrix = tuple[tuple[float, float], tuple[float, float]]


class Kind(NamedTuple):
    """How two numbers describe a box along one axis."""

    to_ends: Matrix
    from_ends: Matrix


ENDS = Kind(((1, 0), (0, 1)), ((1, 0), (0, 1)))
START_SIZE = Kind(((1, 0), (1, 1)), ((1, 0), (-1, 1)))
CENTRE_SIZE = Kind(((1, -0.5), (1, 0.5)), ((0.5, 0.5), (-1, 1)))


class Format(NamedTuple):
    kind: Kind
    columns: tuple[tuple[int, int], ...]  # of each axis's two numbers
    monai_class: str


_FLAT, _DEEP = ((0, 2), (1, 3)), ((0, 3), (1, 4), (2, 5))

# By MONAI's names.
FORMATS = {
    "xyxy": Format(ENDS, _FLAT, "CornerCornerModeTypeA"),
    "xxyy": Format(ENDS, ((0, 1), (2, 3)), "CornerCornerModeTypeB"),
    "xywh": Format(START_SIZE, _FLAT, "CornerSizeMode"),
    "ccwh": Format(CENTRE_SIZE, _FLAT, "CenterSizeMode"),
    "xyzxyz": Format(ENDS, _DEEP, "CornerCornerModeTypeA"),
    "xxyyzz": Format(ENDS, ((0, 1), (2, 3), (4, 5)), "CornerCornerModeTypeB"),
    "xyxyzz": Format(ENDS, (*_FLAT, (4, 5)), "CornerCornerModeTypeC"),
    "xyzwhd": Format(START_SIZE, _DEEP, "CornerSizeMode"),
    "cccwhd": Format(CENTRE_SIZE, _DEEP, "CenterSizeMode"),
}


def _plan(source: Format, target: Format) -> Plan:
    sums = {}
    for given, made in zip(source.columns, target.columns, strict=True):
        for column, (by_low, by_high) in zip(made, target.kind.from_ends, strict=True):
            weights = (float(by_low * low + by_high * high) for low, high in zip(*source.kind.to_ends, strict=True))
            sums[column] = [term for term in zip(given, weights, strict=True) if term[1]]
    return Plan.of([sums[column] for column in sorted(sums)])


def _guarded(plan: Plan, source: Format) -> Plan:
    """MONAI reads a negative size as zero, and warns of corners in the wrong order."""
    partners, columns = dict(source.columns), range(len(plan.first))
    if source.kind is ENDS:
        return plan._replace(partner=tuple(partners.get(c, c) for c in columns))
    return plan._replace(low=tuple(-math.inf if c in partners else 0.0 for c in columns))


PLANS = {
    (a, b): _plan(source, target)
    for a, source in FORMATS.items()
    for b, target in FORMATS.items()
    if len(source.columns) == len(target.columns)
}
MONAI_PLANS = {(a, b): _guarded(plan, FORMATS[a]) for (a, b), plan in PLANS.items()}
