"""Times what is not replaced itself, but belongs in the report: the backward pass, and the wait for a batch."""

from __future__ import annotations

from typing import Any

from fastcore._targets.target import Observer, Reporter


class Timer(Observer):
    def __init__(self, path: str, activity: str) -> None:
        super().__init__(path)
        self.activity = activity

    def intercept(self, reporter: Reporter, /, *args: Any, **kwargs: Any) -> Any:
        before = reporter.switch_to(self.activity)
        try:
            return self.original(*args, **kwargs)
        finally:
            reporter.switch_to(before)


Timer("torch.autograd:backward", "backward")
Timer("torch.utils.data.dataloader:_BaseDataLoaderIter.__next__", "loaders")
