"""The parameter groups and gradient handling that each backend of the optimizer's step is given."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

DTYPES = (torch.float32, torch.float16, torch.bfloat16, torch.float64)  # in the order of csrc/dtype.h
PLAIN = (Tensor, torch.nn.Parameter)

State = dict[Tensor, dict[str, Any]]


class Group(NamedTuple):
    """csrc/step_items.h reads the fields in this order."""

    params: list[Tensor]
    moments: tuple[str, ...]  # keys of the state, which is laid out as in torch
    lr: float | Tensor
    adam: bool  # else SGD
    maximize: bool = False
    decoupled: bool = False
    nesterov: bool = False
    beta1: float | Tensor = 0.0  # or SGD's momentum
    beta2: float | Tensor = 0.0
    eps: float = 0.0
    weight_decay: float = 0.0
    dampening: float = 0.0
    foreach: bool | None = None  # this and the rest concern only `reference`
    capturable: bool = False
    differentiable: bool = False


class Guard(NamedTuple):
    """What happens to the gradients first, in place: unscaling, then clipping. Then the step may be skipped."""

    grad_scale: Tensor | None = None
    found_inf: Tensor | None = None
    max_norm: float = 0.0
    norm: Tensor | None = None  # to clip, a 0-d fp32 tensor that gets the norm before clipping
