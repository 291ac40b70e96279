"""Every public name of `monai.inferers`, with faster sliding windows, and labels from them in bounded memory."""

# mypy: disable-error-code="assignment"
# ruff: noqa: F401, F403

from monai.inferers import *

from fastcore.inferers._labels import sliding_window_labels
from fastcore.inferers._sliding_window import SlidingWindowInferer, sliding_window_inference
