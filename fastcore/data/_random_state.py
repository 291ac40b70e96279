"""Pickles of a loader that has a `DistributedSampler` name this module, so it stays importable."""

from fastcore.data._resuming.random_state import Counted

__all__ = ["Counted"]
