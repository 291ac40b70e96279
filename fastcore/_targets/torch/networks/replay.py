"""Makes a checkpoint's recomputation fuse what its first pass fused, since both must save the same tensors.

By then the modules may have new hooks, the model may be restored, and the patch may be gone. So each fused call is
recorded, and the recomputation takes over its module's calls itself.
"""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Any

from torch import nn

from fastcore._compat.dispatch import call_taking_ops
from fastcore._compat.module_calls import overriding
from fastcore._compat.saved_tensors import Recomputation, is_in_recomputation
from fastcore._ops.select import keeping_backend
from fastcore._targets.torch.networks.state import Call, current

_overriding = threading.RLock()  # threads may share a model


class Replay(Recomputation):
    def __init__(self, frame: Any) -> None:
        super().__init__(frame)
        self._modules: dict[int, nn.Module] = {}
        # A module may be fused in only some of its calls. The number of tensors saved before each tells them apart.
        self._fused: dict[tuple[int, int], Callable[..., Any]] = {}
        self._force_backend = keeping_backend()

    def record(self, fused: Callable[..., Any], module: nn.Module, args: Any, kwargs: Any) -> Any:
        """The result of `fused`, which takes the module's arguments, and may return NotImplemented."""
        key = id(module), self.saved()
        if (result := fused(*args, **kwargs)) is not NotImplemented:
            self._modules[id(module)], self._fused[key] = module, fused
        return result

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with _overriding, overriding(self._modules.values(), self._run_module):
            before, current.replay, undo = current.replay, self, self._force_backend()
            try:
                return super().__call__(*args, **kwargs)
            finally:
                current.replay = before
                undo()

    def _run_module(self, stock: Callable[..., Any], module: nn.Module, args: Any, kwargs: Any) -> Any:
        fused = current.replay is self and is_in_recomputation() and self._fused.get((id(module), self.saved_again()))
        if not fused:
            return stock(*args, **kwargs)
        before, current.call = current.call, Call()
        current.call.is_replay = True
        try:
            result = call_taking_ops(True, fused, *args, **kwargs)
        finally:
            current.call = before
        return stock(*args, **kwargs) if result is NotImplemented else result
