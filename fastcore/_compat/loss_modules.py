"""The private parts of torch that the losses use."""

from torch import _assert_async as assert_without_sync  # on a GPU it fails later, as an index out of bounds does
from torch import nn
from torch.nn.modules.loss import _Loss as TorchLoss  # MONAI checks for this base class, and it stores `reduction`
from torch.nn.modules.module import _has_any_global_hook as has_global_hooks

__all__ = ["TorchLoss", "assert_without_sync", "has_global_hooks", "has_hooks", "runs_users_code"]


def has_hooks(module: nn.Module) -> bool:
    hooks = module._forward_hooks or module._forward_pre_hooks or module._backward_hooks or module._backward_pre_hooks
    return bool(hooks)


def runs_users_code(module: nn.Module) -> bool:
    """Whether calling it runs a hook of its own, or a `forward` that was set on the instance."""
    return has_hooks(module) or "forward" in module.__dict__
