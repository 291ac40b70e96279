"""MONAI's sliding-window inference, bound at import, since a program may rebind its names to fastcore's."""

from monai.inferers.inferer import SlidingWindowInferer
from monai.inferers.utils import sliding_window_inference

__all__ = ["SlidingWindowInferer", "sliding_window_inference"]
