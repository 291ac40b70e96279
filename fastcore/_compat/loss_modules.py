"""The private parts of `torch.nn` that the losses use. Unlike losses.py, this file does not import MONAI."""

from torch import nn
from torch.nn.modules.loss import _Loss as TorchLoss  # MONAI checks for this base class, and it stores `reduction`

__all__ = ["TorchLoss", "has_forward_hooks"]


def has_forward_hooks(module: nn.Module) -> bool:
    return bool(module._forward_hooks)
