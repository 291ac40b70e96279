"""Asks torch which layout it would give a convolution's output. That depends on the kernel that it would choose."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from fastcore._compat.tracing import missing

_WHY_UNKNOWN = missing(torch._C, "_select_conv_backend _conv_determine_backend_memory_format _ConvBackend")


def gives_channels_last(input: Tensor, weight: Tensor, bias: Tensor | None, *options: Any) -> bool | None:
    """For valid arguments of `torch.convolution` on the CPU. None if only running it would tell."""
    if _WHY_UNKNOWN:
        return None
    private: Any = torch._C
    backend = private._select_conv_backend(input, weight, bias, *options)
    if options[-1] > 1 and backend.name not in ("Mkldnn", "MkldnnTranspose"):  # torch concatenates the groups' outputs
        return None
    return private._conv_determine_backend_memory_format(input, weight, backend) != torch.contiguous_format
