"""The parameter groups and gradient handling that each backend of the optimizer's step is given."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

DTYPES = (torch.float32, torch.float16, torch.bfloat16, torch.float64)  # in the order of csrc/dtype.h
PLAIN_TENSOR_TYPES = (Tensor, torch.nn.Parameter)

State = dict[Tensor, dict[str, Any]]


class Group(NamedTuple):
    """One parameter group. csrc/step_items.h reads the fields in this order."""

    params: list[Tensor]
    moments: tuple[str, ...]  # the keys of the moment tensors in each parameter's state, as torch names them
    lr: float | Tensor
    adam: bool  # else SGD
    maximize: bool = False
    decoupled: bool = False  # weight decay as in AdamW
    nesterov: bool = False
    beta1: float | Tensor = 0.0  # or SGD's momentum
    beta2: float | Tensor = 0.0
    eps: float = 0.0
    weight_decay: float = 0.0
    dampening: float = 0.0
    # Where csrc/step_items.h notes the memory that it has checked, for the next step. An optimizer's groups share one.
    checked_extents: bytearray | None = None
    foreach: bool | None = None  # this and the rest concern only `reference`
    capturable: bool = False
    differentiable: bool = False


class GradientScaling(NamedTuple):
    """How the gradients are unscaled and then clipped, in place, before the update, and whether it is skipped."""

    grad_scale: Tensor | None = None  # GradScaler's scale, to divide by
    found_inf: Tensor | None = None  # if not 0, the step is skipped
    max_norm: float = 0.0  # 0 for no clipping
    norm: Tensor | None = None  # with `max_norm`, a 0-d fp32 output for the norm before clipping

    @property
    def rescales(self) -> bool:
        return self.grad_scale is not None or self.norm is not None
