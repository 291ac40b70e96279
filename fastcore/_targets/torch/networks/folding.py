"""In prediction, has a convolution apply the batch norm after it, and that norm's activation, as it writes."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastcore._compat.dispatch import call_taking_ops
from fastcore._ops.convolution import reference, table
from fastcore._ops.convolution.spec import Geometry
from fastcore._ops.norm.reference import apply_folded
from fastcore._ops.norm.spec import FoldedNorm, Parameters, Prologue, Running
from fastcore._targets.torch.networks.check import checked, largest
from fastcore._targets.torch.networks.known import NORMS
from fastcore._targets.torch.networks.norm import Neighbours, fusion_of, run_norm, state_of, why_not_state
from fastcore._targets.torch.networks.state import current


class NextNorm(NamedTuple):
    """A batch norm that is all that reads a convolution's output."""

    neighbours: Neighbours
    layer: Any
    activation: Any

    def run(self, input: Any) -> Tensor:
        return run_norm(self.neighbours, input, self.layer, self.activation)

    def run_with(self, kernel: Any, input: Tensor, arguments: Any, prologue: Prologue | None = None) -> Tensor | None:
        """The result of the convolution and the norm, or None if the kernel does not take both."""
        (weight, bias, geometry), layer = arguments, self.layer
        if kernel not in table.WITH_FOLDED_NORM or layer.training or geometry.transposed or torch.is_grad_enabled():
            return None
        channels, parameters, running, eps = state = state_of(layer, self.activation)
        fits = channels == weight.shape[0] and NORMS[type(layer)][1] == weight.dim() - 2 and running.mean is not None
        if not fits or not (fusion := fusion_of(self.activation, True)) or why_not_state(*state, input):
            return None
        call, norm = current.call, FoldedNorm(parameters, running, eps, *fusion)
        call.note("norm", True, "folded into the convolution")
        norms = {"prologue": prologue, "norm": norm} if prologue else {"norm": norm}
        run = functools.partial(kernel.forward, input, *arguments, **norms)
        if not call.checker:
            return call_taking_ops(False, run)
        tensors = prologue.apply(input.clone()) if prologue else input, weight, bias, *parameters, *running[:2]
        # The norm scales up the convolution's rounding.
        gain = largest((layer.running_var + eps).rsqrt() * (1 if layer.weight is None else layer.weight))
        unit = max(largest(tensors[0]) * largest(weight) * gain, 1)
        return checked(call, run, functools.partial(_stock, geometry, norm), tensors, torch.float64, unit)


def _stock(geometry: Geometry, norm: FoldedNorm, input: Tensor, weight: Tensor, bias: Any, *state: Any) -> Tensor:
    wide = norm._replace(parameters=Parameters(*state[:3]), running=Running(*state[3:]))
    return apply_folded(reference.forward(input, weight, bias, geometry), wide)


def run_folded(convolve: Callable[..., Tensor], count: int, neighbours: Neighbours, input: Any, *layers: Any) -> Tensor:
    """The first `count` layers are the convolution's. A norm and any activation follow."""
    activation = layers[-1] if len(layers) > count + 1 else None
    return convolve(input, *layers[:count], next_norm=NextNorm(neighbours, layers[count], activation))
