"""SGD."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from fastcore._ops.step.spec import Group
from fastcore.optim._base import FusedOptimizer


class SGD(FusedOptimizer, torch.optim.SGD):
    """``torch.optim.SGD``, with its arguments and its state, stepping all tensors in one native call.

    ``foreach``, ``fused``, ``capturable`` and ``max_grad_norm`` are as in :class:`Adam`.
    """

    _per_element = ("momentum_buffer",)
    _hallmark = "dampening"

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: float | Tensor = 0,
        nesterov: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        differentiable: bool = False,
        fused: bool | None = None,
        capturable: bool = False,
        max_grad_norm: float | None = None,
    ) -> None:
        super().__init__(
            params,
            lr,
            momentum,
            dampening,
            weight_decay,
            nesterov,
            maximize=maximize,
            foreach=foreach,
            differentiable=differentiable,
            fused=fused,
        )
        self.max_grad_norm = max_grad_norm

    @staticmethod
    def _describe(group: dict[str, Any]) -> Group:
        return Group(
            group["params"],
            SGD._per_element if group["momentum"] != 0 else (),
            group["lr"],
            adam=False,
            maximize=bool(group["maximize"]),
            nesterov=bool(group["nesterov"]),
            beta1=group["momentum"],
            weight_decay=group["weight_decay"],
            dampening=group["dampening"],
            foreach=group["foreach"],
            differentiable=group["differentiable"],
        )
