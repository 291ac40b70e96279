"""`DiceSpec` and `Weights`, which describe a loss of the Dice family to each backend."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

from torch import Tensor

IDENTITY, SIGMOID, SOFTMAX = range(3)
PLAIN, SQUARED, SOFT = range(3)
NO_TERM, BINARY, CATEGORICAL, FOCAL = range(4)


class DiceSpec(NamedTuple):
    """A Dice term plus a second term that adds up over voxels. csrc/dice.cpp reads the fields in this order."""

    activation: int = SIGMOID  # of the Dice term; the second term has its own
    form: int = PLAIN  # how overlap and miss are measured
    indices: bool = False  # the labels are one channel of class indices
    ignore_index: int | None = None  # only without a second term
    batch: bool = False  # one row of losses for the whole batch, not one per sample
    reduce: bool = True  # return the sum of the (row, channel) losses, not each one
    first_channel: int = 0  # channels before it get no Dice term
    smooth_nr: float = 0.0
    smooth_dr: float = 0.0
    dice_scale: float = 1.0
    over_weight: float = 1.0  # on false positives: 1 for Dice, 2 for Jaccard, 2 alpha for Tversky
    under_weight: float = 1.0  # on false negatives
    term: int = NO_TERM
    term_scale: float = 0.0
    first_term_channel: int = 0
    by_mass: bool = False  # divide the term by the labels' total term weight
    smoothing: float = 0.0  # CATEGORICAL
    gamma: float = 0.0  # FOCAL, as are the next two
    alpha_negative: float = 1.0
    alpha_positive: float = 1.0
    # Divisors of the two scales. As integers they can stay symbolic, so that a new shape does not recompile.
    dice_count: int = 1
    term_count: int = 1

    @property
    def factors(self) -> tuple[float, float]:
        """On the Dice term and the second term. The mean of nothing is NaN, as in torch."""
        return self.dice_scale / (self.dice_count or math.nan), self.term_scale / (self.term_count or math.nan)

    @property
    def coupled(self) -> bool:
        """Whether a voxel's channels share any work."""
        return self.activation == SOFTMAX or self.term == CATEGORICAL or self.indices or self.ignore_index is not None


class Weights(NamedTuple):
    """Contiguous 1-D fp32 tensors: one value, or one for each channel from the term's first on."""

    dice: Tensor | None = None
    term: Tensor | None = None
    positive: Tensor | None = None  # within the term, on positive labels


def _replaced(self: Any, **changes: Any) -> Any:
    return type(self)(*[changes.get(name, self[i]) for i, name in enumerate(self._fields)])


# torch 2.11's compiler cannot carry the result of a named tuple's own `_replace` over a graph break.
DiceSpec._replace = Weights._replace = _replaced  # type: ignore[method-assign, assignment]


def stray_index(value: float, classes: int) -> RuntimeError:
    """The error for a class index that is out of range. MONAI's is a RuntimeError too."""
    return RuntimeError(
        f"class index {value:g} in the target is out of bounds for {classes} classes; indices must be from 0 to "
        f"{classes - 1}. Remap the labels, or leave a value out with ignore_index where the loss has it"
    )
