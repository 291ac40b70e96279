"""Lets a layer recompute one tensor in the backward pass instead of saving it."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor


def version(tensor: Tensor) -> int:
    """How often torch has changed the tensor in place. Autograd compares this before it uses a saved one."""
    return tensor._version


def recomputing(tensor: Tensor, recompute: Callable[[], Tensor]) -> torch.autograd.graph.saved_tensors_hooks:
    """A context in which autograd saves `recompute` in place of `tensor`, and every other tensor as it would have."""
    # Only the innermost hooks run, so those of activation checkpointing or offloading are called from here.
    outer = torch._C._autograd._top_saved_tensors_default_hooks(False)
    identity = _identity(tensor)  # the graph keeps the hooks, so they must not keep the tensor

    def pack(saved: Tensor) -> Callable[[], Tensor]:
        if _identity(saved) == identity:
            return recompute
        if outer:
            packed = outer[0](saved)
            return lambda: outer[1](packed)
        return _checked(saved.detach(), saved._version)

    return torch.autograd.graph.saved_tensors_hooks(pack, lambda unpack: unpack())


def _identity(tensor: Tensor) -> tuple[object, ...]:
    return tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()


def _checked(saved: Tensor, saved_version: int) -> Callable[[], Tensor]:
    """Autograd leaves out this check for tensors that pass through hooks."""

    def unpack() -> Tensor:
        if saved._version != saved_version:
            raise RuntimeError(
                "one of the variables needed for gradient computation has been modified by an inplace operation: "
                f"a tensor of shape {list(saved.shape)} is at version {saved._version}; expected version "
                f"{saved_version}. Change it, or step the optimizer, only after the backward pass"
            )
        return saved

    return unpack
