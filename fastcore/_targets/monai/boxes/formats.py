"""The table of box formats, and the conversion `Plan` for each pair of them."""

from __future__ import annotations

import math
from typing import NamedTuple

from fastcore._ops.box_convert.spec import Plan

Matrix = tuple[tuple[float, float], tuple[float, float]]


class AxisEncoding(NamedTuple):
    """How two numbers describe a box along one axis: the matrices to and from its (low, high) ends."""

    to_ends: Matrix
    from_ends: Matrix


ENDS = AxisEncoding(((1, 0), (0, 1)), ((1, 0), (0, 1)))
START_SIZE = AxisEncoding(((1, 0), (1, 1)), ((1, 0), (-1, 1)))
CENTRE_SIZE = AxisEncoding(((1, -0.5), (1, 0.5)), ((0.5, 0.5), (-1, 1)))


class Format(NamedTuple):
    encoding: AxisEncoding
    columns: tuple[tuple[int, int], ...]  # of each axis's two numbers
    monai_class: str


_COLUMNS_2D, _COLUMNS_3D = ((0, 2), (1, 3)), ((0, 3), (1, 4), (2, 5))

# The keys are MONAI's names.
FORMATS = {
    "xyxy": Format(ENDS, _COLUMNS_2D, "CornerCornerModeTypeA"),
    "xxyy": Format(ENDS, ((0, 1), (2, 3)), "CornerCornerModeTypeB"),
    "xywh": Format(START_SIZE, _COLUMNS_2D, "CornerSizeMode"),
    "ccwh": Format(CENTRE_SIZE, _COLUMNS_2D, "CenterSizeMode"),
    "xyzxyz": Format(ENDS, _COLUMNS_3D, "CornerCornerModeTypeA"),
    "xxyyzz": Format(ENDS, ((0, 1), (2, 3), (4, 5)), "CornerCornerModeTypeB"),
    "xyxyzz": Format(ENDS, (*_COLUMNS_2D, (4, 5)), "CornerCornerModeTypeC"),
    "xyzwhd": Format(START_SIZE, _COLUMNS_3D, "CornerSizeMode"),
    "cccwhd": Format(CENTRE_SIZE, _COLUMNS_3D, "CenterSizeMode"),
}


def _plan(source: Format, target: Format) -> Plan:
    terms = {}
    for inputs, outputs in zip(source.columns, target.columns, strict=True):
        for column, (low_weight, high_weight) in zip(outputs, target.encoding.from_ends, strict=True):
            weights = (
                float(low_weight * low + high_weight * high) for low, high in zip(*source.encoding.to_ends, strict=True)
            )
            terms[column] = [term for term in zip(inputs, weights, strict=True) if term[1]]
    return Plan.from_terms([terms[column] for column in sorted(terms)])


def _with_monai_checks(plan: Plan, source: Format) -> Plan:
    """MONAI reads a negative size as zero, and warns of corners in the wrong order."""
    second_columns, columns = dict(source.columns), range(len(plan.first))
    if source.encoding is ENDS:
        return plan._replace(high_corner=tuple(second_columns.get(c, c) for c in columns))
    return plan._replace(low=tuple(-math.inf if c in second_columns else 0.0 for c in columns))


PLANS = {
    (a, b): _plan(source, target)
    for a, source in FORMATS.items()
    for b, target in FORMATS.items()
    if len(source.columns) == len(target.columns)
}
MONAI_PLANS = {(a, b): _with_monai_checks(plan, FORMATS[a]) for (a, b), plan in PLANS.items()}
