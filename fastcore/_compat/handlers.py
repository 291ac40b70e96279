"""MONAI's metric handlers, bound at import. They have their own file because they import ignite, if it exists."""

from monai.handlers.hausdorff_distance import HausdorffDistance
from monai.handlers.mean_dice import MeanDice
from monai.handlers.surface_distance import SurfaceDistance

__all__ = ["HausdorffDistance", "MeanDice", "SurfaceDistance"]
