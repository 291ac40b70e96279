"""Builds a detection run's optimizer from a configuration, and exports the other helpers that such a script uses."""

from __future__ import annotations

from typing import Any

import torch

from fastcore import _config
from fastcore.boxes import xyxy2xywh
from fastcore.data import DataLoaderX
from fastcore.optim import SGD, Adam
from fastcore.training import (
    clean_str,
    create_logger,
    initialize_weights,
    is_parallel,
    load_checkpoint,
    save_checkpoint,
    select_device,
    time_synchronized,
    torch_distributed_zero_first,
)

__all__ = [
    "DataLoaderX",
    "clean_str",
    "create_logger",
    "get_optimizer",
    "initialize_weights",
    "is_parallel",
    "load_checkpoint",
    "save_checkpoint",
    "select_device",
    "time_synchronized",
    "torch_distributed_zero_first",
    "xyxy2xywh",
]


def get_optimizer(cfg: Any, model: torch.nn.Module | list[dict[str, Any]]) -> SGD | Adam:
    """Build the optimizer that ``cfg.TRAIN`` describes, over the parameters that require gradients.

    Args:
        cfg: ``TRAIN.OPTIMIZER`` is ``"sgd"`` or ``"adam"``, in upper or lower case. SGD uses ``LR0``, ``MOMENTUM``,
            ``WD`` and ``NESTEROV``. Adam uses ``LR0`` and betas ``(MOMENTUM, 0.999)``, and ignores ``WD``.
        model: the model, or a list of parameter groups such as ``param_group_no_wd`` makes.

    Returns:
        A ``fastcore.optim.SGD`` or ``fastcore.optim.Adam``.
    """
    name = _config.one_of(cfg, "TRAIN.OPTIMIZER", ("sgd", "adam"))
    lr, momentum = _config.number(cfg, "TRAIN.LR0"), _config.number(cfg, "TRAIN.MOMENTUM", maximum=1)
    groups = _trainable(model)
    if name == "adam":
        if momentum == 1:
            raise _config.ConfigError("cfg.TRAIN.MOMENTUM is Adam's first beta, so it must be below 1; got 1")
        return Adam(groups, lr=lr, betas=(momentum, 0.999))
    nesterov = _config.flag(cfg, "TRAIN.NESTEROV")
    if nesterov and not momentum:
        raise _config.ConfigError("cfg.TRAIN.NESTEROV is on, which needs cfg.TRAIN.MOMENTUM above 0; got 0")
    return SGD(groups, lr=lr, momentum=momentum, weight_decay=_config.number(cfg, "TRAIN.WD"), nesterov=nesterov)


def _trainable(model: Any) -> list[dict[str, Any]]:
    if isinstance(model, torch.nn.Module):
        model = [{"params": model.parameters()}]
    if not isinstance(model, (list, tuple)) or not all(isinstance(group, dict) for group in model):
        raise TypeError(f"expected cfg and then a model or a list of parameter groups; got a {type(model).__name__}")
    groups = []
    for group in model:
        params = [group["params"]] if isinstance(group["params"], torch.Tensor) else group["params"]
        groups.append(group | {"params": [param for param in params if param.requires_grad]})
    if not any(group["params"] for group in groups):
        raise ValueError("none of the model's parameters needs a gradient; call requires_grad_() on those to train")
    return groups
