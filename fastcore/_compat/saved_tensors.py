"""What autograd saves: lets a layer recompute a tensor in the backward pass, and notices checkpoints."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

from fastcore._compat.tracing import missing

WHY_SAVING_IS_HIDDEN = missing(torch._C._autograd, "_top_saved_tensors_default_hooks")


def is_in_checkpoint() -> bool:
    """Whether activation checkpointing will run this code again, or is doing so, and expects the same saved tensors."""
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(False)
    return hooks is not None and "checkpoint" in (getattr(hooks[0], "__module__", None) or "")


Kind = TypeVar("Kind", bound="Recomputation")


class Recomputation:
    """Stands in for the function by which a checkpoint runs its code again. A subclass says what happens around it."""

    def __init__(self, frame: Any) -> None:
        self._frame, self._function = weakref.ref(frame), frame.recompute_fn
        self._saved_before = 0

    @classmethod
    def of_running_checkpoint(cls: type[Kind]) -> Kind | None:
        """None unless tensors are now saved in the first pass of a checkpoint whose code is as expected."""
        frame = _running_frame()
        if not all(hasattr(frame, name) for name in ("recompute_fn", "weak_holders", "recomp_counter")):
            return None
        if not isinstance(frame.recompute_fn, cls):
            frame.recompute_fn = cls(frame)
        return frame.recompute_fn

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        self._saved_before += self.saved_again()
        return self._function(*args, **kwargs)

    def saved(self) -> int:
        """How many tensors the first pass has saved so far."""
        frame: Any = self._frame()
        return len(frame.weak_holders)

    def saved_again(self) -> int:
        """The same, for the latest recomputation."""
        frame: Any = self._frame()
        return sum(frame.recomp_counter.values()) - self._saved_before


def _running_frame() -> Any:
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(False)
    cells = getattr(hooks and hooks[0], "__closure__", None)
    cell = cells and dict(zip(hooks[0].__code__.co_freevars, cells, strict=True)).get("frame")
    return cell.cell_contents if cell else None


def is_in_recomputation() -> bool:
    return is_in_checkpoint() and _running_frame() is None


def ends_recomputation(error: BaseException) -> bool:
    """Whether a checkpoint has raised this to stop its code, once that has saved the last tensor again."""
    return type(error).__name__ == "_StopRecomputationError"


def version(tensor: Tensor) -> int:
    """How often torch has changed the tensor in place. Autograd compares this before it uses a saved one."""
    return tensor._version


def recomputing(tensor: Tensor, recompute: Callable[[], Tensor]) -> torch.autograd.graph.saved_tensors_hooks:
    """A context in which autograd saves `recompute` in place of `tensor`, and every other tensor as it would have."""
    # Only the innermost hooks run, so those of offloading are called from here.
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
