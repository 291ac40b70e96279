"""What the loss modules share: the call of the op, and the upload of their weights to the GPU without a sync."""

from __future__ import annotations

import functools
import warnings
import weakref
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from fastcore._ops.dice import dice_loss
from fastcore._ops.dice.distributed import sync_batch_loss
from fastcore._ops.dice.spec import PLAIN, SOFT, SQUARED, DiceSpec, Weights

_warned: weakref.WeakSet[nn.Module] = weakref.WeakSet()


def syncs_batch(module: Any) -> bool:
    # Not in validation, where ranks may take different numbers of steps and would wait for each other.
    wanted = module.sync_batch and module.training and torch.is_grad_enabled()
    return bool(wanted and dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1)


def run_loss(
    module: nn.Module,
    is_synced: bool,
    logits: Tensor,
    labels: Tensor,
    weights: Weights,
    spec: DiceSpec,
    mean: bool = False,
) -> Tensor:
    """The loss of this process's batch or, if `is_synced`, of the batches of all processes.

    `mean` says that the second term is a mean, whose `term_count` grows with the batch.
    """
    if not is_synced:
        loss, max_label = dice_loss(logits, labels, weights, spec)
    elif spec.batch:
        loss, max_label = sync_batch_loss(logits, labels, weights, spec, mean)
    else:
        raise ValueError("sync_batch=True needs batch=True, which was switched off after construction")
    # The limit is 2 and not 1, because cubic resampling leaves soft labels a little above 1.
    if max_label >= 2 and module not in _warned:
        _warned.add(module)
        warnings.warn(
            f"the mask holds values up to {max_label:g}, but {type(module).__name__} expects 0 to 1. Divide a 0/255 "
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
