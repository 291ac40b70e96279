"""The `Plan` that describes a box conversion to each backend."""

from __future__ import annotations

from typing import NamedTuple

Numbers = tuple[float, ...]


class Plan(NamedTuple):
    """One entry for each of 4 or 6 columns; later columns pass through. csrc/box_convert.cpp reads this order.

    With x the input clamped between `low` and `high`, a column of the output is
    (first_weight x[first] + second_weight x[second]) / divisor * factor + offset.
    """

    first: tuple[int, ...]
    second: tuple[int, ...]  # -1 for none: a weight of zero would let a NaN through
    first_weight: Numbers
    second_weight: Numbers
    partner: tuple[int, ...] | None = None  # an input column that must not be smaller
    low: Numbers | None = None
    high: Numbers | None = None
    divisor: Numbers | None = None
    factor: Numbers | None = None
    offset: Numbers | None = None

    def transposed(self) -> Plan:
        """Takes the output's gradient to that of the clamped input. No column is read more than twice."""
        reads: list[list[tuple[int, float]]] = [[] for _ in self.first]
        for c in range(len(reads)):
            scale = (self.factor[c] if self.factor else 1.0) / (self.divisor[c] if self.divisor else 1.0)
            reads[self.first[c]].append((c, self.first_weight[c] * scale))
            if self.second[c] >= 0:
                reads[self.second[c]].append((c, self.second_weight[c] * scale))
        return Plan.of(reads)

    @staticmethod
    def of(sums: list[list[tuple[int, float]]]) -> Plan:
        """From each output column's one or two (input column, weight) terms."""
        first, first_weight = zip(*(terms[0] for terms in sums), strict=True)
        second, second_weight = zip(*(terms[1] if terms[1:] else (-1, 0.0) for terms in sums), strict=True)
        return Plan(first, second, first_weight, second_weight)
