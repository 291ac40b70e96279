"""MONAI's Dice losses. Each keeps MONAI's constructor, attributes and state, and adds `sync_batch`."""

from __future__ import annotations

from typing import Any

from monai.losses import dice, tversky
from torch import Tensor, nn

from fastcore._targets.monai.losses import DICE, DICE_CE, DICE_FOCAL, TVERSKY
from fastcore._targets.subclasses import with_stock_signature

for _target in (DICE, DICE_CE, DICE_FOCAL, TVERSKY):
    _target.upstream.reason  # noqa: B018  # now, since torch.compile could not trace the reading of MONAI's source


class _SyncBatch(nn.Module):
    """It must precede the MONAI loss in a class's bases."""

    sync_batch = False

    def __init__(self, *args: Any, sync_batch: bool = False, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.sync_batch = sync_batch
        if sync_batch:
            dice_term: Any = getattr(self, "dice", self)
            dice_term.batch = True


@with_stock_signature
class DiceLoss(_SyncBatch, dice.DiceLoss):
    """The Dice loss: a drop-in ``monai.losses.DiceLoss`` that takes one pass forward and one backward.

    Args:
        *args, **kwargs: those of ``monai.losses.DiceLoss``.
        sync_batch: in training, compute the loss over the batches of all processes. It implies ``batch=True``.

    Example:
        >>> import torch
        >>> from fastcore.losses import DiceLoss
        >>> logits = torch.zeros(2, 4, 8, 8, 8)
        >>> labels = torch.arange(4).repeat(2, 1, 8, 8, 2)
        >>> round(DiceLoss(softmax=True, to_onehot_y=True)(logits, labels).item(), 3)
        0.75
    """

    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        """Compute the loss.

        Args:
            input: the network's output, of shape (batch, classes, ...).
            target: masks of the same shape or, with ``to_onehot_y=True``, class indices of shape (batch, 1, ...).

        Returns:
            A scalar plain tensor, float32 unless ``input`` is float64. With ``reduction="none"`` it has shape (batch,
            classes, 1, ...), without the batch axis if ``batch=True``.
        """
        return DICE(self, input, target)


@with_stock_signature
class TverskyLoss(_SyncBatch, tversky.TverskyLoss):
    """The Tversky loss: a drop-in ``monai.losses.TverskyLoss`` that takes one pass forward and one backward.

    Args:
        *args, **kwargs: those of ``monai.losses.TverskyLoss``.
        sync_batch: in training, compute the loss over the batches of all processes. It implies ``batch=True``.

    Example:
        >>> import torch
        >>> from fastcore.losses import TverskyLoss
        >>> logits = torch.zeros(2, 4, 8, 8, 8)
        >>> labels = torch.arange(4).repeat(2, 1, 8, 8, 2)
        >>> round(TverskyLoss(softmax=True, to_onehot_y=True, alpha=0.3, beta=0.7)(logits, labels).item(), 3)
        0.75
    """

    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        """Compute the loss.

        Args:
            input: the network's output, of shape (batch, classes, ...).
            target: masks of the same shape or, with ``to_onehot_y=True``, class indices of shape (batch, 1, ...).

        Returns:
            A scalar plain tensor, float32 unless ``input`` is float64. With ``reduction="none"`` it has shape (batch,
            classes), or (classes,) if ``batch=True``.
        """
        return TVERSKY(self, input, target)


@with_stock_signature
class DiceCELoss(_SyncBatch, dice.DiceCELoss):
    """Dice plus cross-entropy: a drop-in ``monai.losses.DiceCELoss`` that takes one pass forward and one backward.

    Args:
        *args, **kwargs: those of ``monai.losses.DiceCELoss``.
        sync_batch: in training, compute the loss over the batches of all processes. It implies ``batch=True``.

    Example:
        >>> import torch
        >>> from fastcore.losses import DiceCELoss
        >>> logits = torch.zeros(2, 4, 8, 8, 8)
        >>> labels = torch.arange(4).repeat(2, 1, 8, 8, 2)
        >>> round(DiceCELoss(softmax=True, to_onehot_y=True)(logits, labels).item(), 3)
        2.136
    """

    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        """Compute the loss.

        Args:
            input: the network's output, of shape (batch, classes, ...).
            target: masks of the same shape or, with ``to_onehot_y=True``, class indices of shape (batch, 1, ...).

        Returns:
            A scalar plain tensor, float32 unless ``input`` is float64.
        """
        return DICE_CE(self, input, target)


@with_stock_signature
class DiceFocalLoss(_SyncBatch, dice.DiceFocalLoss):
    """Dice plus focal loss: a drop-in ``monai.losses.DiceFocalLoss`` that takes one pass forward and one backward.

    Args:
        *args, **kwargs: those of ``monai.losses.DiceFocalLoss``.
        sync_batch: in training, compute the loss over the batches of all processes. It implies ``batch=True``.

    Example:
        >>> import torch
        >>> from fastcore.losses import DiceFocalLoss
        >>> logits = torch.zeros(2, 4, 8, 8, 8)
        >>> labels = torch.arange(4).repeat(2, 1, 8, 8, 2)
        >>> round(DiceFocalLoss(softmax=True, to_onehot_y=True)(logits, labels).item(), 3)
        0.923
    """

    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        """Compute the loss.

        Args:
            input: the network's output, of shape (batch, classes, ...).
            target: masks of the same shape or, with ``to_onehot_y=True``, class indices of shape (batch, 1, ...).

        Returns:
            A scalar plain tensor, float32 unless ``input`` is float64. With ``reduction="none"`` it has one value per
            voxel: (batch, classes, ...).
        """
        return DICE_FOCAL(self, input, target)
