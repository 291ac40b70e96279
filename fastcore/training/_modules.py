"""Inspects a model's wrappers, and sets its layers' options."""

from __future__ import annotations

from torch import nn

from fastcore._compat.modules import COMPILED_CHILD, BatchNormBase, compiled_original

_ACTIVATIONS = (nn.Hardswish, nn.LeakyReLU, nn.ReLU, nn.ReLU6)


def is_parallel(model: object) -> bool:
    """Check for a data-parallel wrapper.

    Args:
        model: a model, which may be compiled.

    Returns:
        Whether it is a ``DataParallel`` or a ``DistributedDataParallel``, subclasses included.
    """
    return isinstance(getattr(model, COMPILED_CHILD, model), (nn.DataParallel, nn.parallel.DistributedDataParallel))


def unwrap_model(model: nn.Module) -> nn.Module:
    """The model inside any parallel and compiled wrappers."""
    while (original := compiled_original(model)) is not None or is_parallel(model):
        model = model.get_submodule("module") if original is None else original
    return model


def initialize_weights(model: nn.Module, inplace: bool = True) -> None:
    """Give every batch norm ``eps=1e-3`` and ``momentum=0.03``, as YOLO does. Despite the name, no weight changes.

    Args:
        model: the model to change.
        inplace: also make its Hardswish, LeakyReLU, ReLU and ReLU6 layers work in place.
    """
    for module in model.modules():
        if isinstance(module, BatchNormBase):
            module.eps, module.momentum = 1e-3, 0.03
        elif inplace and isinstance(module, _ACTIVATIONS):
            module.inplace = True
