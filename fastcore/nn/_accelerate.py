"""`accelerate` and `restore`, and what an accelerated module does when it is called."""

from __future__ import annotations

import functools
from typing import Any, TypeVar

from torch import Tensor, nn

from fastcore._compat.module_calls import override_call, remove_override
from fastcore._ops import buffers
from fastcore.nn._blocks import find_block
from fastcore.nn._chains import convolution_inside_shortcut, run_chain
from fastcore.nn._convolution import run_convolution
from fastcore.nn._known import CONVOLUTIONS, NORMS, is_known_class, is_sequential, may_start_region
from fastcore.nn._region import Region, current, for_each_tensor, is_dense_tensor, is_meta_tensor, without_metadata

Model = TypeVar("Model", bound=nn.Module)


def accelerate(model: Model) -> Model:
    """Make a network's convolutions, norms and activations faster, and keep less memory for its backward pass.

    The model computes what it did, up to rounding. Its classes, parameters, buffers and ``state_dict`` are untouched,
    so optimizers and checkpoints made earlier still work. A deep copy stays accelerated, and a pickle is the stock
    model's. Layers that cannot be replaced run as before, and :func:`explain` lists them.

    Args:
        model: any module, on any device. It is changed in place. Call this again after adding layers to it.

    Returns:
        ``model`` itself.

    Example:
        >>> import torch
        >>> from fastcore.nn import accelerate
        >>> model = torch.nn.Sequential(torch.nn.Conv3d(1, 8, 3), torch.nn.InstanceNorm3d(8), torch.nn.PReLU())
        >>> accelerate(model)(torch.rand(2, 1, 18, 18, 18)).shape
        torch.Size([2, 8, 16, 16, 16])
    """
    for module in checked(model).modules():
        if is_known_class(type(module)) and any(map(is_replaceable, module.modules())):
            override_call(module, _call)
    return model


def restore(model: Model) -> Model:
    """Undo :func:`accelerate`. The weights stay as they are now, and memory that was kept for reuse is freed.

    Args:
        model: an accelerated module, or any part of one. It is changed in place.

    Returns:
        ``model`` itself.
    """
    for module in checked(model).modules():
        remove_override(module)
    buffers.release()
    return model


def checked(model: Model) -> Model:
    if not isinstance(model, nn.Module):
        given = f"the class {model.__name__}" if isinstance(model, type) else f"a {type(model).__name__}"
        raise TypeError(f"model must be an instance of torch.nn.Module; got {given}. Pass the network itself")
    return model


def is_replaceable(module: nn.Module) -> bool:
    return type(module) in CONVOLUTIONS or type(module) in NORMS


def _call(module: nn.Module, *inputs: Any) -> Any:
    if current.region or len(inputs) != 1 or is_replaceable(module):
        return _forward(module, *inputs)
    # Any other subclass of Tensor runs code of its own on each tensor.
    if (is_dense_tensor(inputs[0]) or is_meta_tensor(inputs[0])) and may_start_region(module):
        return without_metadata(functools.partial(_forward_as_region, module), inputs[0])
    return _forward(module, *inputs)


def _forward_as_region(module: nn.Module, input: Any) -> Any:
    current.region = region = Region()
    try:
        output = _forward(module, input)
    finally:
        current.region = None
    if not region.is_channels_last:
        return output
    return for_each_tensor(Tensor.contiguous, output)


def _forward(module: Any, *inputs: Any) -> Any:
    kind = type(module)
    if len(inputs) == 1 and (current.region or is_known_class(kind)):
        if kind in CONVOLUTIONS:
            return without_metadata(functools.partial(run_convolution, module), *inputs)
        if is_sequential(kind):
            return run_chain(module, *inputs)
        if kind in NORMS or convolution_inside_shortcut(module):
            return run_chain([module], *inputs)
    if (block := find_block(kind)) and len(inputs) == block.inputs:
        return block.forward(module, functools.partial(run_chain, block.layers(module)), *inputs)
    return module.forward(*inputs)
