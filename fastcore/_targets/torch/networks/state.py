"""The state of one call of a network. Each thread has its own."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fastcore._compat.dispatch import call_taking_ops, take
from fastcore._compat.tracing import is_followed
from fastcore._targets.difference import Difference
from fastcore._targets.target import Reporter

Left = tuple[str, str]  # a kind of op, and why it was left to torch


class Call:
    """A call from outside any other module, and what has run in it."""

    # Within a module in which every `forward` is known, so that no other code sees the tensors: its plan and modules.
    region: Any = None
    norm_output: tuple[Tensor, int] | None = None  # the region's latest, which a convolution may recompute; its version
    deferred_norm: tuple[Tensor, Any] | None = None  # its input and its `Prologue`, for the convolution that is next
    passed_input: tuple[Tensor, Tensor] | None = None  # the latest that a layer has passed on, and its alias
    checker: Reporter | None = None  # if each op is to be compared with torch's
    difference: Difference | None = None
    is_in_checkpoint = False  # from its start, so that the checkpoint may hold other code too
    is_replay = False  # whether a checkpoint is repeating a fused call
    replaced = 0  # ops
    is_idle = False  # whether it has ended with nothing replaced. Later calls like it then run as stock

    def __init__(self, shapes: Sequence[torch.Size] = (), earlier: Call | None = None) -> None:
        """If an earlier call had CPU inputs of these shapes too, the modules that were idle in it run as stock."""
        self.shapes = shapes
        self.left: list[Left] = []
        # These name each module by its id. One is busy if anything was replaced in any of its calls.
        self.left_by_part: dict[int, list[Left]] = {}
        self.busy_parts: set[int] = set()
        self.idle_parts: dict[int, list[Left]] = {}
        if earlier and shapes and shapes == earlier.shapes:
            self.idle_parts = earlier.left_by_part.copy()  # at once, since another thread may still be in that call
            for key in earlier.busy_parts.copy():
                self.idle_parts.pop(key, None)
        self.notes: set[str] = set()

    @classmethod
    def idle(cls, *notes: str) -> Call:
        """One in which everything runs as stock."""
        call = cls()
        call.is_idle, call.notes = True, set(notes)
        return call

    def note(self, kind: str, is_replaced: bool, text: str) -> None:
        """Record how fastcore runs an op, or why it does not."""
        if is_replaced:
            self.replaced += 1
        else:
            self.left.append((kind, text))


class _Current(threading.local):
    call: Any = None
    replay: Any = None


current = _Current()


def run_in(call: Call | None, takes_ops: bool, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call the function as part of another call, or of none."""
    before, current.call = current.call, call
    try:
        return call_taking_ops(takes_ops, function, *args, **kwargs)
    finally:
        current.call = before


def passed_on(input: Tensor) -> Tensor:
    """The input, for a shortcut. If a layer has passed it on, that adds the two gradients without a pass of its own."""
    call = current.call
    latest, call.passed_input = call.passed_input, None
    return latest[1] if latest and latest[0] is input else input


def takes(*ops: str) -> Callable[[Callable[..., Any]], None]:
    """Declare what runs in place of these aten ops inside a network, for a dense input in eager mode."""

    def declare(function: Callable[..., Any]) -> None:
        def kernel(input: Any, *rest: Any) -> Any:
            is_ours = current.call and not is_followed()
            return function(input, *rest) if is_ours and is_dense(input) else None

        for op in ops:
            take(op, kernel)

    return declare


def is_dense(value: Any) -> bool:
    """Whether it is a tensor with ordinary memory, whose class does not take the dispatcher's calls."""
    return (
        isinstance(value, Tensor)
        and type(value).__torch_dispatch__ is Tensor.__torch_dispatch__
        and value.layout == torch.strided
        and not value.is_nested
    )


def is_plain(value: Any) -> bool:
    """Whether it is dense, and of no subclass that runs code of its own."""
    return type(value) in (Tensor, torch.nn.Parameter) and value.layout == torch.strided and not value.is_nested
