"""For `--check`: compares each op that a network really runs with torch's, on the same input.

So none of the program's code runs twice, and no layer's rounding is amplified by the layers after it.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fastcore._compat.dispatch import call_taking_ops
from fastcore._compat.saved_tensors import WHY_SAVING_IS_HIDDEN, is_in_checkpoint
from fastcore._targets.compare import compare, copies, isolated
from fastcore._targets.difference import Difference
from fastcore._targets.target import Reporter
from fastcore._targets.torch.networks.state import Call

_KINKS = 0, 3, 6  # the outputs at which the slope of a ReLU, Hardswish or ReLU6 jumps


def largest(tensor: Tensor) -> float:
    """A value of the usual size, for `checked`."""
    return tensor.detach().abs().max().nan_to_num(0, 0).item()


def checked(
    call: Call,
    run: Callable[[], Any],
    stock: Callable[..., Tensor],
    tensors: Sequence[Any],
    dtype: torch.dtype,
    unit: float,
) -> Any:
    """The result of `run`, after its output and gradients have been compared with those of `stock`.

    Args:
        tensors: The inputs of `run`'s autograd node, then any that it updates. `stock` gets copies, in `dtype`.
        unit: A value of the usual size. Where the right result is zero, rounding is measured against this.
    """
    assert call.checker
    twins: list[Any] = []
    with call.checker.checking():
        twins = [t if t is None else t.detach().to(dtype, copy=True).requires_grad_(t.requires_grad) for t in tensors]
    result = call.checker.timed("ours", run)
    output = result[0] if isinstance(result, tuple) else result
    # A checkpoint would answer a look at the saved tensors by running the program's code.
    has_gradients = output.grad_fn is not None and not (WHY_SAVING_IS_HIDDEN or is_in_checkpoint())
    with call.checker.checking(), isolated(), torch.autocast(output.device.type, enabled=False):
        _time_stock(call.checker, stock, copies(list(tensors)), has_gradients)
        expected = call_taking_ops(False, stock, *twins)
        pairs = [
            (output, expected),
            *((t, twin) for t, twin in zip(tensors[4:], twins[4:], strict=True) if t is not None),
        ]
        if has_gradients:
            pairs += _gradients(call.checker, output, expected, twins)
        call.difference = call.difference or Difference()
        for pair in pairs:
            found, right = (torch.cat([t.detach().flatten(), t.new_full([1], unit)]).to(pair[0].dtype) for t in pair)
            call.difference.add(compare(found, right, "a layer's result"))
    return result


def _time_stock(checker: Reporter, stock: Callable[..., Tensor], twins: list[Any], has_gradients: bool) -> None:
    """In the layer's own dtype, since the comparison may run in a wider one."""
    output = checker.timed("stock", call_taking_ops, False, stock, *twins)
    if has_gradients:
        leaves = [twin for twin in twins if twin is not None and twin.requires_grad]
        checker.timed("stock", torch.autograd.grad, output, leaves, torch.ones_like(output))


def _gradients(checker: Reporter, output: Any, expected: Tensor, twins: list[Any]) -> list[tuple[Tensor, Tensor]]:
    """It calls the output's own node, which runs no hook and frees nothing."""
    places = [index for index, twin in enumerate(twins) if twin is not None and twin.requires_grad]
    with torch.no_grad():
        upstream = torch.empty_like(output).normal_(generator=torch.Generator(output.device))
        # Rounding decides on which side of an activation's kink a value next to it falls.
        for kink in _KINKS:
            ours, theirs = output - kink, expected - kink
            upstream *= (ours.sign() == theirs.sign()) & ((theirs == 0) | (theirs.abs() > 1e-4))
        right = torch.autograd.grad(expected, [twins[index] for index in places], upstream.to(expected.dtype))
        found = checker.timed("ours", output.grad_fn.apply, upstream)
    return [(found[index], gradient) for index, gradient in zip(places, right, strict=True)]
