"""Builds the loss, optimizer, scheduler and metric: fastcore's, or for `--stock` the fastest stock ones."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from monai.losses import dice as stock_losses
from monai.metrics import meandice as stock_metrics
from torch import Tensor, nn
from torch.optim.adam import Adam  # a program may have rebound torch.optim.Adam

from fastcore import losses, metrics, optim
from fastcore.cli.scans.labels import Labels
from fastcore.cli.train.validation import metric_options

_DICE: dict[str, Any] = {"squared_pred": True, "batch": True, "smooth_nr": 0.01, "smooth_dr": 0.01}
_SOFTMAX: dict[str, Any] = _DICE | {"softmax": True, "to_onehot_y": True, "include_background": False}
_SOFTMAX |= {"lambda_dice": 0.5, "lambda_ce": 0.5}


class Parts:
    def __init__(self, model: nn.Module, config: dict[str, Any], labels: Labels, steps: int) -> None:
        is_softmax, is_stock = config["activation"] == "softmax", config["stock"]
        adam: Any = Adam if is_stock else optim.Adam
        self.optimizer = adam(model.parameters(), lr=config["lr"], fused=True)  # with --amp, the step also unscales
        self.metric = (stock_metrics if is_stock else metrics).DiceMetric(**metric_options(labels))
        if is_stock:
            self.scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(self.optimizer, T_max=steps)
            self.loss = _stock_loss(is_softmax)
        else:
            self.scheduler = optim.lr_scheduler.CosineAnnealingLR(self.optimizer, T_max=steps, fused=True)
            self.loss = losses.DiceCELoss(**_SOFTMAX) if is_softmax else losses.DiceBceMultilabelLoss()


def _stock_loss(is_softmax: bool) -> Callable[[Tensor, Tensor], Tensor]:
    dice, dice_ce = stock_losses.DiceLoss(sigmoid=True, **_DICE), stock_losses.DiceCELoss(**_SOFTMAX)

    def loss(logits: Tensor, target: Tensor) -> Tensor:
        logits, target = logits.float(), target.float()
        if is_softmax:
            return dice_ce(logits, target)
        return 0.5 * dice(logits, target) + 0.5 * nn.functional.binary_cross_entropy_with_logits(logits, target)

    return loss
