"""When the `forward` of one of MONAI's Dice losses is replaced, under the patch and in a drop-in class."""

from __future__ import annotations

import copy
import functools
import warnings
from collections.abc import Callable
from typing import Any

import torch
from monai.data import MetaTensor
from torch import Tensor

from fastcore._compat.loss_modules import has_global_hooks
from fastcore._ops.dice import why_no_kernel
from fastcore._ops.dice.modules import run_loss, syncs_batch
from fastcore._ops.select import select, select_if_compiled
from fastcore._targets.compare import compare, isolated, value_and_gradient
from fastcore._targets.monai.losses.options import checked_tensors
from fastcore._targets.monai.meta_tensors import with_metadata_of
from fastcore._targets.subclasses import check_unchanged, is_drop_in
from fastcore._targets.target import Reporter, Target, Unsupported

Run = Callable[..., Tensor]  # `run_loss`, from its logits on


class Forward(Target):
    part = "losses"
    has_submodules = False  # which MONAI's `forward` calls, and `fused` does not

    def __init__(self, kind: type) -> None:
        super().__init__(f"{kind.__module__}:{kind.__name__}.forward")
        self.kind = kind

    def why_not(self, loss: Any, classes: int) -> str | None:
        """What in the loss's options only MONAI's code handles, or None."""
        raise NotImplementedError

    def fused(self, loss: Any, input: Tensor, target: Tensor, run: Run) -> Tensor:
        """The loss of plain tensors."""
        raise NotImplementedError

    def name(self, loss: Any, /, *args: Any, **kwargs: Any) -> str | None:
        return None if is_drop_in(loss) else type(loss).__name__

    def run(self, reporter: Reporter, loss: Any, /, input: Tensor, target: Tensor) -> Tensor:
        """For the patch, which leaves to MONAI each call whose result would have another type, or come more slowly."""
        if not {type(input), type(target)} <= {Tensor, MetaTensor, torch.nn.Parameter}:
            raise Unsupported(f"it was given a {type(input).__name__} and a {type(target).__name__}")
        is_half = input.dtype in (torch.float16, torch.bfloat16) and torch.is_autocast_enabled(input.device.type)
        if not is_half and input.dtype not in (torch.float32, torch.float64):
            raise Unsupported(f"{input.dtype} input outside autocast")
        if target.dtype == torch.float64 != input.dtype and target.shape == input.shape:
            raise Unsupported("float64 masks, which make the loss float64")
        check_unchanged(loss, self.kind, "forward")
        logits, labels = checked_tensors(input, target)
        if reason := self._why_not(loss, logits, is_synced=False):
            raise Unsupported(reason)
        if select("dice", logits.device, reason := why_no_kernel(logits, labels)) == "reference":
            raise Unsupported(reason or f"no compiled kernel runs on {logits.device.type}")
        result = self.fused(loss, logits, labels, functools.partial(run_loss, loss, False))
        return with_metadata_of(result, input, target)

    def run_checked(self, reporter: Reporter, loss: Any, /, input: Tensor, target: Tensor) -> Tensor:
        result = self.run(reporter, loss, input, target)
        with reporter.checking() as record, isolated(input):
            found = reporter.timed(
                "ours", value_and_gradient, functools.partial(self.run, reporter, loss), input, target
            )
            stock = functools.partial(self.original, copy.copy(loss))  # it may store a changed class weight
            record(compare(found, reporter.timed("stock", value_and_gradient, stock, input, target)))
        return result

    def __call__(self, loss: Any, /, input: Tensor, target: Tensor) -> Tensor:
        """For a drop-in, which has `sync_batch`, and returns a plain float32 or float64 tensor whichever code runs."""
        input, target = checked_tensors(input, target)
        is_synced, unknown_code = syncs_batch(loss), self.upstream.reason
        if unknown_code and is_synced:  # MONAI has no code for this that could run
            warnings.warn(f"sync_batch=True may differ from this MONAI's {self.title}, as {unknown_code}", stacklevel=2)
            unknown_code = None
        reason = unknown_code or self._why_not(loss, input, is_synced)
        if not reason and not input.is_cpu and not is_synced:
            reason = _why_no_gpu_kernel(input)
        if not reason:
            return self.fused(loss, input, target, functools.partial(run_loss, loss, is_synced))
        if is_synced:
            raise ValueError(f"sync_batch=True does not cover {reason}")
        if not torch.compiler.is_compiling() and input.numel():
            select("dice", input.device, reason)  # raises if a compiled backend is forced
        input = input if input.dtype == torch.float64 else input.float()
        return self.original(loss, input, target.to(input.dtype))

    def _why_not(self, loss: Any, input: Tensor, is_synced: bool) -> str | None:
        if input.dim() < 3:
            return "input without a spatial axis"
        # A synced rank takes part even without samples, or while a profiler watches every module.
        if not is_synced and input.numel() == 0:
            return "empty input"
        if not is_synced and self.has_submodules and has_global_hooks():
            return "global module hooks, which must see the loss's parts"
        return self.why_not(loss, input.shape[1])


def _why_no_gpu_kernel(input: Tensor) -> str | None:
    """On a GPU, MONAI's code moves a quarter of the bytes that `reference` does."""
    if input.is_meta or torch.compiler.is_compiling() or select_if_compiled("dice", input.device):
        return None
    return f"{input.device.type} tensors without a compiled kernel"
