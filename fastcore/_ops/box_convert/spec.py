"""The `Plan` that describes a box conversion to each backend."""

from __future__ import annotations

from typing import NamedTuple

Numbers = tuple[float, ...]


class Plan(NamedTuple):
    """A box conversion. Each field has an entry for each of 4 or 6 columns, and later columns are copied.

    csrc/box_convert.cpp reads the fields in this order. With x the input clamped between `low` and `high`, a column of
    the output is (first_weight x[first] + second_weight x[second]) / divisor * factor + offset.
    """

    first: tuple[int, ...]
    second: tuple[int, ...]  # -1 for none: a weight of zero would let a NaN through
    first_weight: Numbers
    second_weight: Numbers
    high_corner: tuple[int, ...] | None = None  # the input column that this one must not exceed, if boxes are checked
    low: Numbers | None = None
    high: Numbers | None = None
    divisor: Numbers | None = None
    factor: Numbers | None = None
    offset: Numbers | None = None

    def transposed(self) -> Plan:
        """The plan that maps the output's gradient to the clamped input's. No plan reads a column more than twice."""
        readers: list[list[tuple[int, float]]] = [[] for _ in self.first]
        for c in range(len(readers)):
            scale = (self.factor[c] if self.factor else 1.0) / (self.divisor[c] if self.divisor else 1.0)
            readers[self.first[c]].append((c, self.first_weight[c] * scale))
            if self.second[c] >= 0:
                readers[self.second[c]].append((c, self.second_weight[c] * scale))
        return Plan.from_terms(readers)

    @staticmethod
    def from_terms(column_terms: list[list[tuple[int, float]]]) -> Plan:
        """Build a plan from each output column's one or two (input column, weight) terms."""
        first, first_weight = zip(*(terms[0] for terms in column_terms), strict=True)
        second, second_weight = zip(*(terms[1] if terms[1:] else (-1, 0.0) for terms in column_terms), strict=True)
        return Plan(first, second, first_weight, second_weight)
