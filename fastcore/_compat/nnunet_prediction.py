"""The private method by which nnU-Net's predictor runs its network on one window."""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import Any

from torch import Tensor


def predict_window(predictor: Any, window: Tensor) -> Tensor:
    """The logits of a batch of one window, averaged over its mirror images if the predictor uses them."""
    return predictor._internal_maybe_mirror_and_predict(window)


def predicting_with(predictor: Any, predict: Callable[[Tensor], Tensor]) -> Any:
    """A shallow copy of the predictor, which calls `predict` for each window."""
    twin = copy.copy(predictor)
    twin._internal_maybe_mirror_and_predict = predict
    return twin
