"""Builds the loader, loss, optimizer, scheduler and metric: fastcore's, or for `--stock` the fastest stock ones."""

from __future__ import annotations

import itertools
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from monai import metrics as stock_metrics
from torch import Tensor, nn

from fastcore import data, losses, metrics, optim
from fastcore._compat import datasets as stock_data
from fastcore._compat import losses as stock_losses
from fastcore._compat import optimizers as stock_optim
from fastcore.cli.scans.labels import Labels
from fastcore.cli.train.patches.epochs import Patches
from fastcore.cli.train.validation import metric_options

_DICE: dict[str, Any] = {"squared_pred": True, "batch": True, "smooth_nr": 0.01, "smooth_dr": 0.01}
_SOFTMAX: dict[str, Any] = _DICE | {"softmax": True, "to_onehot_y": True, "include_background": False}
_SOFTMAX |= {"lambda_dice": 0.5, "lambda_ce": 0.5}


@dataclass(frozen=True)
class Parts:
    loader: Any
    loss: Callable[[Tensor, Tensor], Tensor]
    optimizer: torch.optim.Optimizer
    scheduler: torch.optim.lr_scheduler.CosineAnnealingLR
    metric: stock_metrics.DiceMetric


def fastcore_parts(patches: Patches, model: nn.Module, config: dict[str, Any], labels: Labels) -> Parts:
    # Each rank already has its own seed. Not adding another gives it the same batches as with --stock.
    loader = data.ThreadDataLoader(patches.dataset, rank_seeds=False, **patches.batching)
    optimizer = optim.Adam(model.parameters(), lr=config["lr"], fused=True)  # with --amp, the step also unscales
    scheduler = optim.lr_scheduler.CosineAnnealingLR(optimizer, T_max=config["epochs"] * len(loader), fused=True)
    loss = losses.DiceCELoss(**_SOFTMAX) if config["activation"] == "softmax" else losses.DiceBceMultilabelLoss()
    return Parts(loader, loss, optimizer, scheduler, metrics.DiceMetric(**metric_options(labels)))


def stock_parts(patches: Patches, model: nn.Module, config: dict[str, Any], labels: Labels) -> Parts:
    loader = ReplayingLoader(stock_data.ThreadDataLoader(patches.dataset, **patches.batching))
    optimizer = stock_optim.Adam(model.parameters(), lr=config["lr"], fused=True)
    scheduler = stock_optim.CosineAnnealingLR(optimizer, T_max=config["epochs"] * len(loader))
    dice, dice_ce = stock_losses.DiceLoss(sigmoid=True, **_DICE), stock_losses.DiceCELoss(**_SOFTMAX)

    def loss(logits: Tensor, target: Tensor) -> Tensor:
        logits, target = logits.float(), target.float()
        if config["activation"] == "softmax":
            return dice_ce(logits, target)
        return 0.5 * dice(logits, target) + 0.5 * nn.functional.binary_cross_entropy_with_logits(logits, target)

    return Parts(loader, loss, optimizer, scheduler, stock_metrics.DiceMetric(**metric_options(labels)))


class ReplayingLoader:
    """Makes MONAI's loader resumable. It cannot save its position, so earlier batches are made again and dropped."""

    def __init__(self, loader: stock_data.MonaiDataLoader) -> None:
        self._loader, self._delivered, self._made = loader, 0, 0

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> Iterator[Any]:
        epochs, batches = divmod(self._delivered - self._made, len(self))
        for _ in range(epochs):
            deque(self._loader, maxlen=0)
        for batch in itertools.islice(self._loader, batches, None):
            self._made = self._delivered = self._delivered + 1
            yield batch
        if self._delivered % len(self) or self._made == 0:
            raise RuntimeError("MONAI's loader ended the epoch early, as it does after an error in a transform")

    def state_dict(self) -> dict[str, int]:
        return {"version": 1, "delivered": self._delivered}

    def load_state_dict(self, state: dict[str, int]) -> None:
        self._delivered = state["delivered"]
