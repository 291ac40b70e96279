"""What a check finds."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass
class Difference:
    """How far fastcore's results have been from the stock code's."""

    relative: float = 0.0  # the largest difference, as a share of the largest value in the stock array
    absolute: float = 0.0  # that same difference
    labels: int = 0  # the elements of arrays that hold only whole numbers
    differing_labels: int = 0
    is_beyond_rounding: bool = False
    mismatch: str | None = None  # a difference that is no number, such as one of shapes

    def add(self, other: Difference) -> None:
        self.relative, self.absolute = max((self.relative, self.absolute), (other.relative, other.absolute))
        self.labels += other.labels
        self.differing_labels += other.differing_labels
        self.is_beyond_rounding |= other.is_beyond_rounding
        self.mismatch = self.mismatch or other.mismatch
