"""Looks at and adjusts a model's layers."""

from __future__ import annotations

from torch import nn

_ACTIVATIONS = (nn.Hardswish, nn.LeakyReLU, nn.ReLU, nn.ReLU6)


def is_parallel(model: object) -> bool:
    """Whether it is a ``DataParallel`` or a ``DistributedDataParallel``, or of a subclass, compiled or not."""
    return isinstance(getattr(model, "_orig_mod", model), (nn.DataParallel, nn.parallel.DistributedDataParallel))


def unwrapped(model: nn.Module) -> nn.Module:
    """The model inside any parallel and compiled wrappers."""
    while "_orig_mod" in model._modules or is_parallel(model):
        model = model.get_submodule("_orig_mod" if "_orig_mod" in model._modules else "module")
    return model


def initialize_weights(model: nn.Module, inplace: bool = True) -> None:
    """Give every batch norm ``eps=1e-3`` and ``momentum=0.03``. No weight changes.

    Hardswish, LeakyReLU, ReLU and ReLU6 become in-place. With ``inplace=False`` they stay as they are.
    """
    for module in model.modules():
        if isinstance(module, nn.modules.batchnorm._BatchNorm):
            module.eps, module.momentum = 1e-3, 0.03
        elif inplace and isinstance(module, _ACTIVATIONS):
            module.inplace = True
