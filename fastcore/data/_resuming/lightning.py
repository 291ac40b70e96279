"""Tells Lightning's loop from a hand-written one, since they resume from an epoch's last batch in different ways.

A `for` loop resumes in the saved epoch, and expects a pass with nothing left. Lightning counts the batches itself: it
resumes in the next epoch, and would take an empty pass for the whole of that. Both make the same calls on a loader
with the same state, so only the call stack shows which it is.
"""

from __future__ import annotations

import sys
import traceback

_FETCHERS = ("lightning.pytorch.loops.fetchers", "pytorch_lightning.loops.fetchers")


def lightning_is_fetching() -> bool:
    return any(frame.f_globals.get("__name__") in _FETCHERS for frame, _ in traceback.walk_stack(sys._getframe()))
