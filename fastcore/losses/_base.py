"""The base class of the losses, and the upload of their weights to the GPU without a sync."""

from __future__ import annotations

import functools
import warnings

import torch
import torch.distributed as dist
from torch import Tensor

from fastcore._compat.loss_modules import TorchLoss
from fastcore._ops.dice import dice_loss
from fastcore._ops.dice.distributed import sync_batch_loss
from fastcore._ops.dice.spec import PLAIN, SOFT, SQUARED, DiceSpec, Weights


class FusedLoss(TorchLoss):
    """Calls the Dice op, on this process's batch or on the batches of all processes."""

    sync_batch = False
    _warned = False

    def _syncs_batch(self) -> bool:
        # Not in validation, where ranks may take different numbers of steps and would wait for each other.
        wanted = self.sync_batch and self.training and torch.is_grad_enabled()
        return bool(wanted and dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1)

    def _run(self, logits: Tensor, labels: Tensor, weights: Weights, spec: DiceSpec, mean: bool = False) -> Tensor:
        """Compute the loss. `mean` says that the second term is a mean, whose `term_count` grows with the batch."""
        if self._syncs_batch():
            if not spec.batch:
                raise ValueError("sync_batch=True needs batch=True, which was switched off after construction")
            loss, max_label = sync_batch_loss(logits, labels, weights, spec, mean)
        else:
            loss, max_label = dice_loss(logits, labels, weights, spec)
        # The limit is 2 and not 1, because cubic resampling leaves soft labels a little above 1.
        if max_label >= 2 and not self._warned:
            self._warned = True
            warnings.warn(
                f"the mask holds values up to {max_label:g}, but {type(self).__name__} expects 0 to 1. Divide a 0/255 "
                "mask by 255; class indices need to_onehot_y=True or one mask per class.",
                stacklevel=2,
            )
        return loss


def dice_form(squared: bool, soft: bool) -> int:
    return SQUARED if squared else SOFT if soft else PLAIN


def weights_on_device(weights: Tensor, device: torch.device) -> Tensor:
    """A contiguous 1-D fp32 copy of the weights on `device`, which a later edit of the caller's cannot reach."""
    if weights.is_cpu and device.type == "cuda" and not torch.compiler.is_compiling():
        return _uploaded(tuple(weights.flatten().tolist()), device)
    return weights.detach().flatten().to(device, torch.float32, copy=True)


@functools.lru_cache(maxsize=1024)
def _uploaded(values: tuple[float, ...], device: torch.device) -> Tensor:
    # Users seldom move a loss to the GPU, and a copy on each call would sync and could not be captured.
    with torch.inference_mode(False):
        return torch.tensor(values, dtype=torch.float32, device="cpu").pin_memory().to(device, non_blocking=True)
