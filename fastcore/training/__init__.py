"""What a training script needs around its loop: checkpoints, logs, devices and batch budgets."""

from fastcore.training._files import read_checkpoint, write_checkpoint
from fastcore.training._load import load_checkpoint
from fastcore.training._modules import initialize_weights, is_parallel
from fastcore.training._ranks import torch_distributed_zero_first
from fastcore.training._save import create_checkpoint, save_checkpoint

__all__ = [
    "create_checkpoint",
    "initialize_weights",
    "is_parallel",
    "load_checkpoint",
    "read_checkpoint",
    "save_checkpoint",
    "torch_distributed_zero_first",
    "write_checkpoint",
]
