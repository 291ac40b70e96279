"""Adam and AdamW."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from fastcore._ops.step.spec import Group
from fastcore.optim._base import FusedOptimizer

_MOMENTS = ("exp_avg", "exp_avg_sq", "max_exp_avg_sq")


class Adam(FusedOptimizer, torch.optim.Adam):
    """``torch.optim.Adam``, with its arguments and its state, stepping all tensors in one native call.

    Parameters in float16 or bfloat16 are updated in float32 and rounded once. ``foreach``, ``fused`` and
    ``capturable`` do not affect the choice of backend; ``fused=False`` leaves unscaling to ``GradScaler``.

    Args:
        max_grad_norm: clip the gradients as ``clip_grad_norm_`` does, after unscaling. ``grad_norm`` then holds
            the last step's norm.
    """

    _per_element = _MOMENTS
    _hallmark = "amsgrad"

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float | Tensor, float | Tensor] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        amsgrad: bool = False,
        *,
        foreach: bool | None = None,
        maximize: bool = False,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        decoupled_weight_decay: bool = False,
        max_grad_norm: float | None = None,
    ) -> None:
        # By name, since in AdamW the next constructor would be torch's AdamW.
        torch.optim.Adam.__init__(
            self,
            params,
            lr,
            betas,
            eps,
            weight_decay,
            amsgrad,
            foreach=foreach,
            maximize=maximize,
            capturable=capturable,
            differentiable=differentiable,
            fused=fused,
            decoupled_weight_decay=decoupled_weight_decay,
        )
        self.max_grad_norm = max_grad_norm

    @staticmethod
    def _describe(group: dict[str, Any]) -> Group:
        beta1, beta2 = group["betas"]
        return Group(
            group["params"],
            _MOMENTS if group["amsgrad"] else _MOMENTS[:2],
            group["lr"],
            adam=True,
            maximize=bool(group["maximize"]),
            decoupled=bool(group["decoupled_weight_decay"]),
            beta1=beta1,
            beta2=beta2,
            eps=group["eps"],
            weight_decay=group["weight_decay"],
            foreach=group["foreach"],
            capturable=group["capturable"],
            differentiable=group["differentiable"],
        )


class AdamW(Adam, torch.optim.AdamW):
    """``torch.optim.AdamW``, which is :class:`Adam` with decoupled weight decay."""

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float | Tensor, float | Tensor] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        max_grad_norm: float | None = None,
    ) -> None:
        super().__init__(
            params,
            lr,
            betas,
            eps,
            weight_decay,
            amsgrad,
            foreach=foreach,
            maximize=maximize,
            capturable=capturable,
            differentiable=differentiable,
            fused=fused,
            decoupled_weight_decay=True,
            max_grad_norm=max_grad_norm,
        )
