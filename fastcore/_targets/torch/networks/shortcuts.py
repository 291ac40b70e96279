"""The steps in which a shortcut joins a chain: residual sums, and the concatenations of a dense block."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor, nn

from fastcore._ops import buffers
from fastcore._targets.torch.networks.norm import Neighbours, fusion_of, run_norm, takes_shortcut
from fastcore._targets.torch.networks.state import current, passed_on
from fastcore._targets.torch.networks.steps import Step, on_plain_tensor, run_steps

MIN_DENSE_ELEMENTS = 1 << 14  # of a dense block's input. Smaller ones are copied faster than Python can avoid it


def run_sum(is_in_place: bool, owns_input: bool, input: Any, shortcut: Any, activation: Any = None) -> Tensor:
    """`is_in_place` says how the block writes it. A tensor that nothing else reads may hold any sum of its own form."""
    if is_in_place or (owns_input and _are_alike(input, shortcut)):
        input += shortcut
    else:
        input = input + shortcut
    return input if activation is None else activation.forward(input)


def _are_alike(first: Any, second: Any) -> bool:
    if not type(first) is type(second) is Tensor:
        return False
    return (first.dtype, first.shape, first.stride()) == (second.dtype, second.shape, second.stride())


def run_norm_and_sum(
    neighbours: Neighbours, is_in_place: bool, input: Any, shortcut: Any, layer: Any, activation: Any = None
) -> Tensor:
    """The activation comes before the sum if `neighbours.adds_last`, and otherwise after it."""
    before, after = (activation, None) if neighbours.adds_last else (None, activation)
    # A check must see where the activation's kink is, which a later sum would hide.
    if not (
        takes_shortcut(input, shortcut) and (before is None or (fusion_of(before, True) and not current.call.checker))
    ):
        output = on_plain_tensor(functools.partial(run_norm, neighbours), input, layer, before)
        return run_sum(is_in_place, False, output, shortcut, after)
    if after is None or _may_follow_sum(after):
        return run_norm(neighbours, input, layer, activation, shortcut)
    return after.forward(run_norm(neighbours, input, layer, None, shortcut))


def _may_follow_sum(activation: Any) -> bool:
    """The gradient needs the output, so torch must save that too: the program may change any other in place."""
    if not torch.is_grad_enabled():
        return fusion_of(activation, True) is not None
    kind = type(activation)
    return kind is nn.ReLU or (kind is nn.LeakyReLU and activation.inplace and activation.negative_slope > 0)


def copy_if_saved(input: Any) -> Any:
    """For a block whose first layer saves a concatenation of the input alone, so that the program may change that."""
    return torch.cat([input], 1) if torch.is_grad_enabled() else input


def run_dense_block(layers: list[list[Step]], modules: list[Any], input: Any) -> Tensor:
    """Each layer starts with a norm, and appends its result to its input. All write to one buffer, and read its start.

    So each channel is copied and saved once, and not once for each later layer.
    """
    buffer = None
    for index, steps in enumerate(layers):
        new = run_steps(steps, modules, input)
        input, later = passed_on(input), len(layers) - index - 1
        if index == 0 and later and _may_append(input, new) and input.is_contiguous():
            buffer = buffers.new_empty(input, (len(new), input.shape[1] + len(layers) * new.shape[1], *new.shape[2:]))
            buffer.narrow(1, 0, input.shape[1]).copy_(input.detach())
        # The program may change the block's result in place, so that shares no memory with what the norms have saved.
        if buffer is not None and (later or not torch.is_grad_enabled()) and _may_append(input, new):
            room = buffer.shape[1] - input.shape[1] - new.shape[1]
            if room >= 0 and (later or room == 0):
                input = (_Appending.apply if torch.is_grad_enabled() else _appended)(input, new, buffer)
                continue
        input, buffer = torch.cat([input, new], 1), None
    return input


def _may_append(input: Any, new: Any) -> bool:
    return (
        type(input) is type(new) is Tensor
        and input.is_cpu
        and new.is_cpu
        and input.numel() >= MIN_DENSE_ELEMENTS
        and (input.dtype, input.shape[0], input.shape[2:]) == (new.dtype, new.shape[0], new.shape[2:])
        and new.is_contiguous()
        and input.stride(1) == new.stride(1) > 1  # or only torch knows whether its result is channels-last
    )


def _appended(first: Tensor, second: Tensor, buffer: Tensor) -> Tensor:
    """Concatenates, given a buffer that starts with the first tensor."""
    start, count = first.shape[1], second.shape[1]
    buffer.narrow(1, start, count).copy_(second)
    return buffer.narrow(1, 0, start + count).data  # which later writes to the buffer do not count as changing


class _Appending(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, first: Tensor, second: Tensor, buffer: Tensor) -> Tensor:
        ctx.channels = first.shape[1], second.shape[1]
        return _appended(first, second, buffer)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, Tensor, None]:
        start, count = ctx.channels
        return upstream.narrow(1, 0, start), upstream.narrow(1, start, count), None
