"""Tells Lightning's training loop from a hand-written one, since they resume differently after an epoch's last batch.

A `for` loop resumes in the saved epoch, and expects a pass with no batches left. Lightning counts the batches itself:
it resumes in the next epoch, and would take an empty pass for that whole epoch.

Both make the same calls on a loader with the same state, so only the call stack shows which it is. No public hook
serves: Lightning gives a loader no reference to the Trainer, and its hooks go only to modules and callbacks. The user
would have to add a callback, or an entry point would add one to every Trainer in the environment. The stack is
searched once per loaded state.
"""

from __future__ import annotations

import inspect
import traceback

_FETCHER_MODULES = ("lightning.pytorch.loops.fetchers", "pytorch_lightning.loops.fetchers")


def lightning_is_fetching() -> bool:
    """Whether the caller was reached from a Lightning Trainer's request for a batch."""
    frames = traceback.walk_stack(inspect.currentframe())
    return any(frame.f_globals.get("__name__") in _FETCHER_MODULES for frame, _ in frames)
