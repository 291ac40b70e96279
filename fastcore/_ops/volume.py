"""Prepares and checks the (batch, channel, voxel) tensors that the losses' and metrics' kernels read."""

from __future__ import annotations

import torch
from torch import Tensor

from fastcore._compat.tracing import is_transforming

FLOATS = (torch.float32, torch.float16, torch.bfloat16)
READABLE = (*FLOATS, torch.uint8, torch.bool, torch.int64, torch.float64, torch.int8, torch.int16, torch.int32)


def flat(tensor: Tensor) -> Tensor:
    """Flatten the spatial axes into one. It is a view of a contiguous or channels-last tensor, and else may copy."""
    return tensor.flatten(2) if tensor.dim() > 2 else tensor.unsqueeze(2)


def plain(tensor: Tensor, name: str) -> Tensor:
    """Unwrap a MONAI MetaTensor, on which each op costs ten times as much. `name` is for the error message."""
    if type(tensor) is Tensor:
        return tensor
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} must be a tensor; got {type(tensor).__name__}")
    return tensor.as_tensor() if hasattr(tensor, "as_tensor") else tensor


def check_device(prediction: Tensor, name: str, labels: Tensor, label_name: str) -> None:
    if prediction.device != labels.device:
        raise ValueError(
            f"{label_name} is on {labels.device} but {name} is on {prediction.device}; move them to one device"
        )


def uncovered(prediction: Tensor, dtypes: tuple[torch.dtype, ...], labels: Tensor) -> str | None:
    """The reason why only `reference` can handle these tensors, or None. It is `select`'s `fallback_reason`."""
    if prediction.dtype not in dtypes:
        return f"{prediction.dtype} logits"
    if labels.dtype not in READABLE:
        return f"{labels.dtype} labels"
    if type(prediction) not in (Tensor, torch.nn.Parameter) or type(labels) not in (Tensor, torch.nn.Parameter):
        return "tensor subclasses"
    if is_transforming():
        return "torch.func transforms and forward-mode autograd"
    return None
