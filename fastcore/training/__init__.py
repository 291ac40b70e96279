"""Helpers for a training script: checkpoints, logging, device selection and counting batches."""

from fastcore._distributed import all_gather_values
from fastcore.training._budgets import MisconfigurationException
from fastcore.training._device import select_device, time_synchronized
from fastcore.training._files import read_checkpoint, write_checkpoint
from fastcore.training._load import load_checkpoint
from fastcore.training._logs import clean_str, create_logger
from fastcore.training._mixin import TrainerDataLoadingMixin
from fastcore.training._modules import initialize_weights, is_parallel
from fastcore.training._ranks import torch_distributed_zero_first
from fastcore.training._save import create_checkpoint, save_checkpoint

__all__ = [
    "MisconfigurationException",
    "TrainerDataLoadingMixin",
    "all_gather_values",
    "clean_str",
    "create_checkpoint",
    "create_logger",
    "initialize_weights",
    "is_parallel",
    "load_checkpoint",
    "read_checkpoint",
    "save_checkpoint",
    "select_device",
    "time_synchronized",
    "torch_distributed_zero_first",
    "write_checkpoint",
]
