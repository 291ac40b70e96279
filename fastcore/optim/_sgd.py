"""SGD."""

from __future__ import annotations

from torch import Tensor
from torch.optim.optimizer import ParamsT
from torch.optim.sgd import SGD as TorchSGD

from fastcore._targets.torch.optimizers import SGD_STEP
from fastcore.optim._base import FusedOptimizer


class SGD(FusedOptimizer, TorchSGD):
    """``torch.optim.SGD``, with the same arguments and state. One compiled call updates all parameters.

    Parameters in float16 or bfloat16 are updated in float32 and rounded once.

    Args:
        params: the tensors to optimize, or a list of parameter groups.
        lr: the learning rate, as a number or a one-element tensor.
        momentum: the momentum buffer's decay rate. With 0 there is no buffer.
        dampening: after the first step, a gradient enters the buffer multiplied by ``1 - dampening``.
        weight_decay: the L2 penalty's coefficient.
        nesterov: use Nesterov momentum.
        maximize: ascend the gradient.
        foreach, capturable: accepted, but they do not choose the backend.
        differentiable: let autograd record the step, which then runs torch's own code.
        fused: if true, the step itself unscales for ``GradScaler`` and skips an overflow, with no GPU sync. Step hooks
            and wrappers then see scaled gradients, as in torch. The step is compiled either way.
        max_grad_norm: clip the gradients' global norm in the step, after unscaling, as ``clip_grad_norm_`` does.
            The attribute ``grad_norm`` then holds the last step's norm before clipping, as a 0-d tensor.

    Example:
        >>> import torch
        >>> from fastcore.optim import SGD
        >>> weight = torch.ones(2, requires_grad=True)
        >>> optimizer = SGD([weight], lr=0.1, momentum=0.9)
        >>> weight.sum().backward()
        >>> optimizer.step()
        >>> weight.detach()
        tensor([0.9000, 0.9000])
    """

    _target = SGD_STEP
    _required_group_key = "dampening"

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
