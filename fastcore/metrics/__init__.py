"""Drop-in replacements for MONAI's segmentation metrics."""

from fastcore.metrics._dice import DiceMetric
from fastcore.metrics._iou import MeanIoU
from fastcore.metrics._surface import HausdorffDistanceMetric, SurfaceDiceMetric, SurfaceDistanceMetric

__all__ = ["DiceMetric", "HausdorffDistanceMetric", "MeanIoU", "SurfaceDiceMetric", "SurfaceDistanceMetric"]
