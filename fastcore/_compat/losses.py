"""MONAI's Dice losses, bound at import.

Someone may rebind `monai.losses.DiceLoss` to fastcore's subclass. If fastcore looked that name up later, it would take
the stock `DiceLoss` inside a `DiceCELoss` for a user's replacement, and silently stop fusing.
"""

from monai.losses.dice import DiceCELoss, DiceFocalLoss, DiceLoss
from monai.losses.focal_loss import FocalLoss
from monai.losses.tversky import TverskyLoss

__all__ = ["DiceCELoss", "DiceFocalLoss", "DiceLoss", "FocalLoss", "TverskyLoss"]
