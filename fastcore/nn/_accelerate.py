"""`accelerate` and `restore`."""

from __future__ import annotations

import re
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

from torch import nn

from fastcore._compat.module_calls import Override, override_of, set_override
from fastcore._ops import buffers
from fastcore._targets.monai import attention, blocks  # noqa: F401
from fastcore._targets.torch.networks.calls import Network, run_module, run_network
from fastcore._targets.torch.networks.state import current, run_in

Model = TypeVar("Model", bound=nn.Module)

_pool_users: dict[int, Callable[[], Any]] = {}  # by each accelerated model's id, what ends its use of the pool


def accelerate(model: Model) -> Model:
    """Make a network's convolutions, norms and activations faster, and keep less memory for its backward pass.

    The model computes what it did, up to rounding. Its classes, parameters, buffers and ``state_dict`` are untouched,
    so optimizers and checkpoints made earlier still work. A deep copy stays accelerated, and a pickle is the stock
    model's. Layers that cannot be replaced run as before, and :func:`explain` lists them.

    Args:
        model: any module, on any device. It is changed in place.

    Returns:
        ``model`` itself.

    Example:
        >>> import torch
        >>> from fastcore.nn import accelerate
        >>> model = torch.nn.Sequential(torch.nn.Conv3d(1, 8, 3), torch.nn.InstanceNorm3d(8), torch.nn.PReLU())
        >>> accelerate(model)(torch.rand(2, 1, 18, 18, 18)).shape
        torch.Size([2, 8, 16, 16, 16])
    """
    is_whole = override_of(checked(model)) in (None, _WHOLE)
    for _, module in model.named_modules():
        kind = type(module)
        is_other_layer = kind.__module__.startswith("torch.nn.") and not re.search("Conv|Norm", kind.__name__)
        if any(True for _ in module.children()) or not is_other_layer:
            set_override(module, _WHOLE if module is model and is_whole else _PART)
    if id(model) not in _pool_users:
        _pool_users[id(model)] = weakref.finalize(model, _leave_pool, id(model), buffers.serve_all())
    return model


def restore(model: Model) -> Model:
    """Undo :func:`accelerate`. The weights stay as they are now, and memory that was kept for reuse is freed.

    Args:
        model: an accelerated module, or any part of one. It is changed in place.

    Returns:
        ``model`` itself.
    """
    is_part = override_of(checked(model)) in (_PART, _RESTORED_PART)
    for _, module in model.named_modules():
        set_override(module, _RESTORED_PART if module is model and is_part else None)
    if leave_pool := _pool_users.get(id(model)):
        leave_pool()
    buffers.release()
    return model


def _leave_pool(key: int, stop: Callable[[], None]) -> None:
    del _pool_users[key]
    stop()


def checked(model: Model) -> Model:
    if not isinstance(model, nn.Module):
        given = f"the class {model.__name__}" if isinstance(model, type) else f"a {type(model).__name__}"
        raise TypeError(f"model must be an instance of torch.nn.Module; got {given}. Pass the network itself")
    return model


def is_accelerated(module: nn.Module) -> bool:
    return override_of(module) in (_WHOLE, _PART)


def _call(stock: Callable[..., Any], module: nn.Module, args: Any, kwargs: Any) -> Any:
    if current.call:
        return run_module(stock, module, args, kwargs)
    return run_network(Network.of(module).choose_call(module, args, kwargs), stock, module, args, kwargs)


def _call_stock(stock: Callable[..., Any], module: nn.Module, args: Any, kwargs: Any) -> Any:
    return run_in(None, False, stock, *args, **kwargs)


# A restored part keeps an override, since the ops of the model around it are still replaced.
_WHOLE, _PART, _RESTORED_PART = Override(_call), Override(_call), Override(_call_stock, may_be_skipped=False)
