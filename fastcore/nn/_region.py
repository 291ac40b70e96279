"""The state of a forward pass through an accelerated model. Each thread has its own."""

from __future__ import annotations

import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn


@dataclass
class Region:
    """One call of a module in which every `forward` is known, so that no other code sees the tensors inside it."""

    norm_output: Any = None  # the latest, which a convolution may recompute
    norm_output_version: int = 0
    is_channels_last: bool = False  # whether a norm kept that layout, where torch's may have given a contiguous tensor


class _Current(threading.local):
    region: Region | None = None
    note: Callable[[nn.Module, bool, str], Any] | None = None  # tells `explain` whether and how a layer was replaced


current = _Current()


def is_dense_tensor(value: Any) -> bool:
    """Whether it is a tensor with ordinary memory, and not of a subclass."""
    return type(value) in (Tensor, nn.Parameter) and value.layout == torch.strided and not value.is_nested


def is_meta_tensor(value: object) -> bool:
    return type(value).__name__ == "MetaTensor" and type(value).__module__ == "monai.data.meta_tensor"


def without_metadata(function: Callable[[Tensor], Any], input: Any) -> Any:
    """Call `function` on a MetaTensor's plain tensor, and give its result the metadata that a torch op would."""
    if not is_meta_tensor(input):
        return function(input)
    plain = input.as_tensor()

    def wrapped(output: Tensor) -> Tensor:
        return input if output is plain else input.update_meta([output.as_subclass(type(input))], None, (input,), {})[0]

    return for_each_tensor(wrapped, function(plain))


def for_each_tensor(function: Callable[[Tensor], Tensor], output: Any) -> Any:
    """Apply `function` to a known module's result: a tensor, or a list or tuple of them."""
    return type(output)(map(function, output)) if isinstance(output, list | tuple) else function(output)
