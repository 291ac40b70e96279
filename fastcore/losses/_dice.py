"""`DiceBceMultilabelLoss`: sigmoid Dice plus binary cross-entropy."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from enum import Enum

import torch
from torch import Tensor

from fastcore._compat.loss_modules import TorchLoss
from fastcore._ops.dice import spec as op
from fastcore._ops.dice.modules import dice_form, run_loss, syncs_batch, weights_on_device
from fastcore._ops.volume import check_device, plain

Weights = Tensor | Sequence[float] | float


class DiceBceMultilabelLoss(TorchLoss):
    """``w_dice`` times sigmoid Dice plus ``w_bce`` times mean binary cross-entropy, from logits.

    Channels are independent, so a voxel may belong to several classes. Each channel's loss is the weighted sum of its
    Dice term and its mean cross-entropy.

    Args:
        w_dice: the factor on the Dice term.
        w_bce: the factor on the cross-entropy.
        reduction: ``"mean"`` or ``"sum"`` over the channels, or ``"none"`` for a tensor of shape ``(channels,)``.
            MONAI's ``LossReduction`` works too.
        include_background: if false, the Dice term is the average of the channels after the first. The
            cross-entropy still covers them all.
        squared_pred, jaccard, smooth_nr, smooth_dr, batch, weight, soft_label: as in ``monai.losses.DiceLoss``.
            They affect only the Dice term.
        pos_weight: the cross-entropy's weight on positive voxels: one number, or one per channel.
        sync_batch: in training, take the loss over the batches of all processes. It implies ``batch``.

    Example:
        >>> import torch
        >>> from fastcore.losses import DiceBceMultilabelLoss
        >>> logits, masks = torch.zeros(2, 3, 8, 8, 8), torch.ones(2, 3, 8, 8, 8)
        >>> round(DiceBceMultilabelLoss()(logits, masks).item(), 3)
        0.447
    """

    class_weight: Tensor | None
    pos_weight: Tensor | None

    def __init__(
        self,
        w_dice: float = 0.5,
        w_bce: float = 0.5,
        reduction: str | Enum = "mean",
        *,
        include_background: bool = True,
        squared_pred: bool = True,
        jaccard: bool = False,
        smooth_nr: float = 0.01,
        smooth_dr: float = 0.01,
        batch: bool = True,
        weight: Weights | None = None,
        soft_label: bool = False,
        pos_weight: Weights | None = None,
        sync_batch: bool = False,
    ) -> None:
        super().__init__(reduction=_checked_reduction(reduction))
        self.w_dice, self.w_bce = float(w_dice), float(w_bce)
        self.include_background = include_background
        self.squared_pred, self.jaccard, self.soft_label = squared_pred, jaccard, soft_label
        self.batch, self.sync_batch = batch or sync_batch, sync_batch
        self.smooth_nr, self.smooth_dr = float(smooth_nr), float(smooth_dr)
        self.register_buffer("class_weight", _checked_weights(weight, "weight"))
        self.register_buffer("pos_weight", _checked_weights(pos_weight, "pos_weight"))

    def forward(self, pred: Tensor, label: Tensor) -> Tensor:
        """Compute the loss.

        Args:
            pred: logits, of shape (batch, channels, ...).
            label: one mask per channel with values from 0 to 1, of the same shape.

        Returns:
            A scalar, or shape (channels,) with ``reduction="none"``. It is float32 unless ``pred`` is float64.
        """
        pred, label = plain(pred, "pred"), plain(label, "label")
        _check_input(pred, label)
        channels = pred.shape[1]
        if channels == 1 and not self.include_background:
            warnings.warn("single channel prediction, `include_background=False` ignored.", stacklevel=2)
        first = 0 if self.include_background or channels == 1 else 1
        reduction = _checked_reduction(self.reduction)
        mean = 1 / channels if reduction == "mean" else 1.0
        mismatch_weight = 2.0 if self.jaccard else 1.0
        spec = op.DiceSpec(
            form=dice_form(self.squared_pred, self.soft_label),
            batch=bool(self.batch),
            reduce=reduction != "none",
            first_channel=first,
            smooth_nr=self.smooth_nr,
            smooth_dr=self.smooth_dr,
            dice_scale=self.w_dice * mean * channels / (channels - first),
            dice_count=1 if self.batch else pred.shape[0],
            fp_weight=mismatch_weight,
            fn_weight=mismatch_weight,
            term=op.BINARY,
            term_scale=self.w_bce * mean,
            term_count=pred.numel() // channels,
        )
        # MONAI ignores the weight when there is only one class.
        weight = _per_channel(self.class_weight, "weight", pred, first) if channels - first > 1 else None
        weights = op.Weights(weight, None, _per_channel(self.pos_weight, "pos_weight", pred, 0))
        is_synced = syncs_batch(self)
        loss = run_loss(self, is_synced, pred, label, weights, spec, mean=True)
        loss = loss if spec.reduce else loss.sum(0)
        return loss if pred.shape[0] or is_synced else loss * torch.nan  # a mean over no samples


def _checked_reduction(given: str | Enum) -> str:
    name = given.value if isinstance(given, Enum) else given
    if name not in ("mean", "sum", "none"):
        raise ValueError(f"reduction must be 'mean', 'sum' or 'none'; got {given!r}")
    return name


def _checked_weights(given: Weights | None, name: str) -> Tensor | None:
    if given is None:
        return None
    weights = torch.as_tensor(given, dtype=torch.float32).detach()
    if weights.squeeze().dim() > 1:
        raise ValueError(f"{name} must be one number or one per channel; got shape {tuple(weights.shape)}")
    if not (weights >= 0).all():
        raise ValueError(f"{name} must not be negative or NaN; got {weights.flatten().tolist()}")
    return weights


def _per_channel(weights: Tensor | None, name: str, pred: Tensor, first: int) -> Tensor | None:
    if weights is None:
        return None
    count = pred.shape[1] - first
    if weights.numel() not in (1, count):
        besides = " besides the background" if first else ""
        raise ValueError(f"{name} has {weights.numel()} values but pred has {count} channels{besides}")
    return weights_on_device(weights, pred.device)


def _check_input(pred: Tensor, label: Tensor) -> None:
    if pred.shape != label.shape:
        raise ValueError(
            f"label has shape {tuple(label.shape)} but pred has shape {tuple(pred.shape)}; "
            "the label needs one mask per channel, so one-hot encode class indices first"
        )
    if pred.dim() < 2 or pred.shape[1] == 0:
        raise ValueError(f"pred must have shape (batch, channels, ...) with a channel or more; got {tuple(pred.shape)}")
    check_device(pred, "pred", label, "label")
    if not pred.is_floating_point() or label.is_complex():
        raise TypeError(f"pred must hold floating-point logits and label a real mask; got {pred.dtype}, {label.dtype}")
