"""The step of MONAI's `Novograd`, with each parameter's scalars in Python, and no temporary of its size."""

from __future__ import annotations

import math
from typing import Any

import torch
from monai.optimizers import Novograd
from torch import Tensor

from fastcore._ops.step.spec import PLAIN_TENSOR_TYPES
from fastcore._targets.subclasses import check_unchanged
from fastcore._targets.target import Unsupported
from fastcore._targets.torch.optimizers import Step


class _Novograd(Step):
    def check_supported(self, optimizer: Any) -> None:
        check_unchanged(optimizer, Novograd, "step")
        for group in optimizer.param_groups:
            if group["amsgrad"] or not all(isinstance(each, int | float) for each in (*group["betas"], group["eps"])):
                raise Unsupported("amsgrad=True, or options given as tensors")
            for param in group["params"]:
                if (grad := param.grad) is None:
                    continue
                if type(param) not in PLAIN_TENSOR_TYPES or not param.is_cpu or param.dtype != torch.float32:
                    raise Unsupported("it is replaced only for plain float32 parameters on the CPU")
                if grad.layout is not torch.strided or not optimizer.state.get(param):
                    raise Unsupported("sparse gradients, or a parameter's first step")

    def step(self, optimizer: Any, schedule: Any = None, max_norm: float = 0) -> None:
        for group in optimizer.param_groups:
            for param in group["params"]:
                if (grad := param.grad) is not None:
                    _update(param.data, grad.data, optimizer.state[param], group)  # as MONAI's, it raises no version


def _update(param: Tensor, grad: Tensor, state: dict[str, Any], group: dict[str, Any]) -> None:
    (beta1, beta2), flat, momentum = group["betas"], grad.reshape(-1), state["exp_avg"]
    square, before = flat.dot(flat).item(), state["exp_avg_sq"].item()
    average = beta2 * before + (1 - beta2) * square if before else square
    state["exp_avg_sq"].fill_(average)
    state["step"] += 1
    grad.div_(math.sqrt(average) + group["eps"])  # MONAI's leaves these changes in the gradient too
    if group["weight_decay"]:
        grad.add_(param, alpha=group["weight_decay"])
    if group["grad_averaging"]:
        grad.mul_(1 - beta1)
    param.add_(torch.add(grad, momentum, alpha=beta1, out=momentum), alpha=-group["lr"])


_Novograd("monai.optimizers.novograd:Novograd.step")
