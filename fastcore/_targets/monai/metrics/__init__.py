"""MONAI's segmentation metrics. Its handlers hold these, and so need no target of their own."""

from fastcore._compat.metrics import SCORE_BATCH
from fastcore._targets.monai.metrics.overlap import Dice, IoU
from fastcore._targets.monai.metrics.surface import Hausdorff, SurfaceDice, SurfaceDistance

DICE = Dice(f"monai.metrics.meandice:DiceMetric.{SCORE_BATCH}")
IOU = IoU(f"monai.metrics.meaniou:MeanIoU.{SCORE_BATCH}")
HAUSDORFF = Hausdorff(f"monai.metrics.hausdorff_distance:HausdorffDistanceMetric.{SCORE_BATCH}")
SURFACE_DISTANCE = SurfaceDistance(f"monai.metrics.surface_distance:SurfaceDistanceMetric.{SCORE_BATCH}")
SURFACE_DICE = SurfaceDice(f"monai.metrics.surface_dice:SurfaceDiceMetric.{SCORE_BATCH}")
