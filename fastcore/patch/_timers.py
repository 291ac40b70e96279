"""Times what is not replaced itself, but belongs in the report: the backward pass, and the wait for a batch."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from fastcore._compat.torch_patch_points import is_compiler_active, next_batch
from fastcore.patch._replacement import Replacement
from fastcore.patch._session import Session


def apply(session: Session) -> None:
    _Timer(session, torch.autograd.backward, "backward").start()
    _Timer(session, next_batch, "loaders").start()


class _Timer(Replacement):
    def __init__(self, session: Session, function: Callable[..., Any], activity: str) -> None:
        super().__init__(session, function)
        self.part = activity

    def call(self, /, *args: Any, **kwargs: Any) -> Any:
        if is_compiler_active():
            return self.original(*args, **kwargs)
        before = self.session.log.switch_to(self.part)
        try:
            return self.original(*args, **kwargs)
        finally:
            self.session.log.switch_to(before)
