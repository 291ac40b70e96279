"""Optimizers that update all tensors, and their learning-rate schedule, in one native call."""

from fastcore.optim import lr_scheduler
from fastcore.optim._adam import Adam, AdamW
from fastcore.optim._param_groups import param_group_fc, param_group_multitask, param_group_no_wd
from fastcore.optim._registry import (
    LR_SCHEDULER_REGISTRY,
    OPTIMIZER_REGISTRY,
    build_lr_scheduler,
    build_optimizer,
    register_cosine_lr_scheduler,
    register_torch_lr_scheduler,
    register_torch_optimizers,
)
from fastcore.optim._sgd import SGD

__all__ = [
    "LR_SCHEDULER_REGISTRY",
    "OPTIMIZER_REGISTRY",
    "SGD",
    "Adam",
    "AdamW",
    "build_lr_scheduler",
    "build_optimizer",
    "lr_scheduler",
    "param_group_fc",
    "param_group_multitask",
    "param_group_no_wd",
    "register_cosine_lr_scheduler",
    "register_torch_lr_scheduler",
    "register_torch_optimizers",
]
