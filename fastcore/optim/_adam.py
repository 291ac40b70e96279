"""Adam and AdamW."""

from __future__ import annotations

from torch import Tensor
from torch.optim.adam import Adam as TorchAdam
from torch.optim.adamw import AdamW as TorchAdamW
from torch.optim.optimizer import ParamsT

from fastcore._targets.torch.optimizers import ADAM_STEP
from fastcore.optim._base import FusedOptimizer


class Adam(FusedOptimizer, TorchAdam):
    """``torch.optim.Adam``, with the same arguments and state. One compiled call updates all parameters.

    Parameters in float16 or bfloat16 are updated in float32 and rounded once.

    Args:
        params: the tensors to optimize, or a list of parameter groups.
        lr: the learning rate, as a number or a one-element tensor.
        betas: the decay rates of the running means of the gradient and of its square.
        eps: added to the denominator.
        weight_decay: the L2 penalty's coefficient.
        amsgrad: divide by the largest second moment so far.
        maximize: ascend the gradient.
        decoupled_weight_decay: shrink the parameters directly, as :class:`AdamW` does.
        foreach, capturable: accepted as in torch. They do not choose the backend.
        differentiable: let autograd record the step, which then runs torch's own code.
        fused: if true, the step itself unscales for ``GradScaler`` and skips an overflow, with no GPU sync. Step hooks
            and wrappers then see scaled gradients, as in torch. The step is compiled either way.
        max_grad_norm: clip the gradients' global norm in the step, after unscaling, as ``clip_grad_norm_`` does.
            The attribute ``grad_norm`` then holds the last step's norm before clipping, as a 0-d tensor.

    Example:
        >>> import torch
        >>> from fastcore.optim import Adam
        >>> weight = torch.ones(2, requires_grad=True)
        >>> optimizer = Adam([weight], lr=0.1)
        >>> weight.sum().backward()
        >>> optimizer.step()
        >>> weight.detach()
        tensor([0.9000, 0.9000])
    """

    _target = ADAM_STEP
    _required_group_key = "amsgrad"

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
        # Not super(): for AdamW that would be torch's AdamW, whose arguments differ.
        TorchAdam.__init__(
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


class AdamW(Adam, TorchAdamW):
    """``torch.optim.AdamW``: :class:`Adam` with decoupled weight decay. One compiled call updates all parameters.

    Args:
        params: the tensors to optimize, or a list of parameter groups.
        lr: the learning rate, as a number or a one-element tensor.
        betas: the decay rates of the running means of the gradient and of its square.
        eps: added to the denominator.
        weight_decay: each step multiplies the parameters by ``1 - lr * weight_decay``.
        amsgrad: divide by the largest second moment so far.
        maximize: ascend the gradient.
        foreach, capturable: accepted as in torch. They do not choose the backend.
        differentiable: let autograd record the step, which then runs torch's own code.
        fused: if true, the step itself unscales for ``GradScaler`` and skips an overflow, with no GPU sync. Step hooks
            and wrappers then see scaled gradients, as in torch. The step is compiled either way.
        max_grad_norm: clip the gradients' global norm in the step, after unscaling, as ``clip_grad_norm_`` does.
            The attribute ``grad_norm`` then holds the last step's norm before clipping, as a 0-d tensor.

    Example:
        >>> import torch
        >>> from fastcore.optim import AdamW
        >>> weight = torch.ones(2, requires_grad=True)
        >>> optimizer = AdamW([weight], lr=0.1, weight_decay=0.5)
        >>> weight.sum().backward()
        >>> optimizer.step()
        >>> weight.detach()
        tensor([0.8500, 0.8500])
    """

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
