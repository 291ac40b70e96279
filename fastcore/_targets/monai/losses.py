"""MONAI's Dice losses."""

from __future__ import annotations

import copy
from typing import Any, NoReturn

import torch
from monai.data import MetaTensor
from torch import Tensor

from fastcore import losses
from fastcore._compat import losses as stock
from fastcore._targets.compare import compare, copies, isolated
from fastcore._targets.monai.meta_tensors import with_metadata_of
from fastcore._targets.subclasses import DropInMethod
from fastcore._targets.target import Reporter, Unsupported


def _decline(loss: Any, forward: Any, input: Tensor, target: Tensor, fallback_reason: str) -> NoReturn:
    raise Unsupported(fallback_reason)


class _Forward(DropInMethod):
    part = "losses"

    def run(self, reporter: Reporter, loss: Any, /, input: Tensor, target: Tensor) -> Any:
        if not {type(input), type(target)} <= {Tensor, MetaTensor, torch.nn.Parameter}:
            raise Unsupported(f"it was given a {type(input).__name__} and a {type(target).__name__}")
        is_half = input.dtype in (torch.float16, torch.bfloat16) and torch.is_autocast_enabled(input.device.type)
        if not is_half and input.dtype not in (torch.float32, torch.float64):
            raise Unsupported(f"{input.dtype} input outside autocast")
        if target.dtype == torch.float64 != input.dtype and target.shape == input.shape:
            raise Unsupported("float64 masks, which make the loss float64")
        labels = target
        if input.requires_grad and target.shape != input.shape:
            # MONAI's backward pass reads a one-hot copy, so the program may overwrite the class indices before it.
            labels = (target.as_tensor() if isinstance(target, MetaTensor) else target).clone()
        return with_metadata_of(super().run(reporter, loss, input, labels), input, target)

    def run_checked(self, reporter: Reporter, loss: Any, /, input: Tensor, target: Tensor) -> Any:
        result = self.run(reporter, loss, input, target)
        with reporter.checking() as record, isolated(input):
            found = _value_and_gradient(lambda *pair: self.run(reporter, loss, *pair), input, target)
            # MONAI's forward may store a changed class weight.
            spare = copy.copy(loss)
            record(compare(found, _value_and_gradient(lambda *pair: self.original(spare, *pair), input, target)))
        return result


def _value_and_gradient(forward: Any, input: Tensor, target: Tensor) -> dict[str, Any]:
    input, target = copies((input, target))
    value = forward(input, target)
    has_gradient = value.requires_grad and input.requires_grad
    gradient = torch.autograd.grad(value.sum(), input)[0].as_subclass(Tensor) if has_gradient else None
    return {"loss": value, "gradient": gradient}


for name in ("DiceLoss", "DiceCELoss", "DiceFocalLoss", "TverskyLoss"):
    overrides = {"_run_monai_forward": _decline, "_syncs_batch": lambda loss: False}
    _Forward(getattr(stock, name), getattr(losses, name), "forward", **overrides)
