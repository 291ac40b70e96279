"""Makes a checkpoint's recomputation fuse what its first pass fused, since both must save the same tensors.

By then the modules may have new hooks, the model may be restored, and the patch may be gone. So each fused call is
recorded, and the recomputation takes over its module's calls itself.
"""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable
from typing import Any

from torch import nn

from fastcore._compat.module_calls import overriding
from fastcore._compat.saved_tensors import Recomputation, is_in_recomputation
from fastcore._ops.select import keeping_backend
from fastcore._targets.torch.networks.state import Call, current, run_in

_overriding = threading.RLock()  # threads may share a model


class Replay(Recomputation):
    def __init__(self, frame: Any) -> None:
        super().__init__(frame)
        self._modules: dict[int, nn.Module] = {}
        # A module may be fused in only some of its calls. The number of tensors saved before each tells them apart.
        self._fused: dict[tuple[int, int], Callable[..., Any]] = {}
        self._is_in_network = False  # if so, the ops between its modules were replaced too
        self._force_backend = keeping_backend()

    def record(self, fused: Callable[..., Any], module: nn.Module, args: Any, kwargs: Any) -> Any:
        """The result of `fused`, which takes the module's arguments, and may return NotImplemented."""
        key, self._is_in_network = (id(module), self.saved()), not current.call.is_in_checkpoint
        if (result := fused(*args, **kwargs)) is not NotImplemented:
            self._modules[id(module)], self._fused[key] = module, fused
        return result

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with _overriding, overriding(self._modules.values(), self._run_module):
            before, current.replay, undo = current.replay, self, self._force_backend()
            try:
                run = functools.partial(super().__call__, *args, **kwargs)
                return run_in(Call(), True, run) if self._is_in_network else run()
            finally:
                current.replay = before
                undo()

    def _run_module(self, stock: Callable[..., Any], module: nn.Module, args: Any, kwargs: Any) -> Any:
        fused = current.replay is self and is_in_recomputation() and self._fused.get((id(module), self.saved_again()))
        if not fused:
            return stock(*args, **kwargs)
        call = Call()
        call.is_replay = True
        result = run_in(call, True, fused, *args, **kwargs)
        return stock(*args, **kwargs) if result is NotImplemented else result
