"""`DiceSpec` and `Weights`, which describe a loss of the Dice family to each backend."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor

IDENTITY, SIGMOID, SOFTMAX = range(3)
PLAIN, SQUARED, SOFT = range(3)
NO_TERM, BINARY, CATEGORICAL, FOCAL = range(4)
BAD_VALUES = "a Dice loss was given a class index that is out of bounds, or a negative weight"


class DiceSpec(NamedTuple):
    """Describes a loss: a Dice term, plus an optional second term that is a sum over voxels.

    csrc/dice.cpp and the registered op read the fields in this order.
    """

    activation: int = SIGMOID  # of the Dice term; the second term always reads the logits
    form: int = PLAIN  # how intersection and mismatch are measured; see reference.py
    indices: bool = False  # the labels are one channel of class indices
    ignore_index: int | None = None  # only without a second term
    batch: bool = False  # one row of losses for the whole batch, not one per sample
    reduce: bool = True  # return the sum of the (row, channel) losses, not each one
    first_channel: int = 0  # channels before it get no Dice term
    smooth_nr: float = 0.0
    smooth_dr: float = 0.0
    dice_scale: float = 1.0
    fp_weight: float = 1.0  # on false positives: 1 for Dice, 2 for Jaccard, 2 alpha for Tversky
    fn_weight: float = 1.0  # on false negatives
    term: int = NO_TERM  # the second term: binary or categorical cross-entropy, or focal loss
    term_scale: float = 0.0
    first_term_channel: int = 0  # channels before it get no second term
    weighted_mean: bool = False  # divide the term by the labels' total class weight, as torch's cross-entropy does
    smoothing: float = 0.0  # label smoothing, for CATEGORICAL
    gamma: float = 0.0  # this and the two alphas are for FOCAL
    alpha_negative: float = 1.0
    alpha_positive: float = 1.0
    # Divisors of the two scales. As integers they can stay symbolic, so that a new shape does not recompile.
    dice_count: int = 1
    term_count: int = 1

    @property
    def scales(self) -> tuple[float, float]:
        """The final factors on the Dice term and the second term. A count of 0 gives NaN, as an empty mean does."""
        return self.dice_scale / (self.dice_count or math.nan), self.term_scale / (self.term_count or math.nan)

    @property
    def needs_all_channels(self) -> bool:
        """Whether a kernel must hold all channels of a voxel at once."""
        return self.activation == SOFTMAX or self.term == CATEGORICAL or self.indices or self.ignore_index is not None


class Weights(NamedTuple):
    """Class weights, as contiguous 1-D fp32 tensors: one value, or one per channel from that term's first channel."""

    dice: Tensor | None = None
    term: Tensor | None = None
    positive: Tensor | None = None  # the second term's weight on positive labels


@dataclass(slots=True)
class Copies:
    """Where the forward pass copies its inputs. The backward pass reads these, so the caller may overwrite its own.

    On the CPU `labels` may be bytes. A backend replaces it with a full copy if bytes cannot hold the labels.
    """

    logits: Tensor
    labels: Tensor


def _replace_fields(self: Any, **changes: Any) -> Any:
    return type(self)(*[changes.get(name, self[i]) for i, name in enumerate(self._fields)])


# torch 2.11's compiler cannot carry the result of a named tuple's own `_replace` over a graph break.
DiceSpec._replace = Weights._replace = _replace_fields  # type: ignore[method-assign, assignment]


def class_index_error(value: float, classes: int) -> RuntimeError:
    """The error for a class index that is out of range. MONAI's is a RuntimeError too."""
    return RuntimeError(
        f"class index {value:g} in the target is out of bounds for {classes} classes; indices must be from 0 to "
        f"{classes - 1}. Remap the labels, or leave a value out with ignore_index where the loss has it"
    )
