"""What a backend of the norm is given, besides the input."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

# PReLU is LEAKY with a `slope` among the parameters. The cuda backend has none of those from ELU on.
NO_ACTIVATION, RELU, LEAKY, ELU, SILU, GELU, GELU_BY_TANH, RELU6, HARDSWISH = range(9)


class NormSpec(NamedTuple):
    """A norm and the activation after it. csrc/norm.cpp reads the fields by position."""

    groups: int  # of channels that share a mean and a variance. Instance and batch norm have one for each channel
    over_batch: bool  # whether the samples share them too
    fixed: bool = False  # whether they are the running statistics, and not the input's. It implies `over_batch`
    eps: float = 1e-5
    activation: int = NO_ACTIVATION
    negative_slope: float = 0.0  # or the alpha of ELU
    dtype: torch.dtype | None = None  # of the output, if it is not the input's
    # Writing over a tensor that nothing else reads spares the CPU a new one's page faults and cache misses.
    may_overwrite_input: bool = False  # with the output
    may_overwrite_gradient: bool = False  # the output's, with the input's
    saves_weight: bool = True  # itself, as torch's batch and group norm do. Its instance norm saves a copy
    # Only the cpp backend takes a shortcut.
    adds_last: bool = False  # whether a shortcut is added to the activation's result, and not to its input
    passes_input: bool = False  # as a second result, whose gradient is then added to the input's in the same pass


class Parameters(NamedTuple):
    """Contiguous float32 vectors, with a value for each channel. `slope` may also have one value for all."""

    weight: Tensor | None = None
    bias: Tensor | None = None
    slope: Tensor | None = None


class Running(NamedTuple):
    """Running statistics: contiguous float32 vectors with a value for each channel, and their update's momentum."""

    mean: Tensor | None = None
    var: Tensor | None = None
    momentum: float = 0.0


class Prologue(NamedTuple):
    """A norm that has yet to be applied, which a convolution does as it reads. csrc/ reads the first two fields."""

    coefficients: Tensor  # (1 or batch, 4, channel), as csrc/prologue.h lists them
    is_relu: bool
    read: Callable[[], Tensor]  # gives the norm's input, in the backward pass
    apply: Callable[[Tensor], Tensor]  # computes its output from that, without a graph


class FoldedNorm(NamedTuple):
    """A norm with running statistics and its activation, which a convolution applies as it writes. csrc/ reads it."""

    parameters: Parameters
    running: Running
    eps: float
    activation: int
    negative_slope: float


def empty_statistics(input: Tensor, spec: NormSpec) -> Tensor:
    """Room for each group's mean, what rounding that to float32 has lost, and 1 / sqrt(variance + eps)."""
    return input.new_empty((1 if spec.over_batch else input.shape[0], spec.groups, 3), dtype=torch.float32)
