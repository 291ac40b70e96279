"""The parts around the model: fastcore's, or for `--stock` MONAI's and torch's own, each at its fastest."""

from __future__ import annotations

import itertools
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import monai.data
import monai.losses
import monai.metrics
import torch
from torch import Tensor, nn

from fastcore import data, losses, metrics, optim
from fastcore.cli._patches import Patches


@dataclass(frozen=True)
class Parts:
    loader: Any
    loss: Callable[[Tensor, Tensor], Tensor]
    optimizer: torch.optim.Optimizer
    scheduler: torch.optim.lr_scheduler.LRScheduler
    metric: monai.metrics.DiceMetric


def fastcore_parts(patches: Patches, model: nn.Module, lr: float, epochs: int, ranks: int) -> Parts:
    dataset = data.CacheDataset(patches.cases, patches.transform, progress=False)
    # The ranks have seeds of their own already, and so get the batches that they would with --stock.
    loader = data.ThreadDataLoader(dataset, rank_seeds=False, **patches.batching)
    optimizer = optim.Adam(model.parameters(), lr=lr, fused=True)  # with --amp, the step also unscales
    scheduler = optim.lr_scheduler.CosineAnnealingLR(optimizer, T_max=epochs * len(loader), fused=True)
    return Parts(loader, losses.DiceBceMultilabelLoss(), optimizer, scheduler, metrics.DiceMetric())


def stock_parts(patches: Patches, model: nn.Module, lr: float, epochs: int, ranks: int) -> Parts:
    # No transform here writes to its input, so the cache need not be copied for each patch.
    dataset = monai.data.CacheDataset(patches.cases, patches.transform, progress=False, copy_cache=False)
    loader = Replaying(monai.data.ThreadDataLoader(dataset, **patches.batching))
    optimizer = torch.optim.Adam(model.parameters(), lr=lr, fused=True)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, T_max=epochs * len(loader))
    dice = monai.losses.DiceLoss(sigmoid=True, squared_pred=True, batch=True, smooth_nr=0.01, smooth_dr=0.01)

    def loss(logits: Tensor, masks: Tensor) -> Tensor:
        logits, masks = logits.float(), masks.float()
        return 0.5 * dice(logits, masks) + 0.5 * nn.functional.binary_cross_entropy_with_logits(logits, masks)

    return Parts(loader, loss, optimizer, scheduler, monai.metrics.DiceMetric())


class Replaying:
    """MONAI's loader cannot save its place, so it resumes by making the earlier batches again."""

    def __init__(self, loader: monai.data.DataLoader) -> None:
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
