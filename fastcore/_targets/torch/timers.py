"""What is not replaced itself, but belongs in the report: the backward pass, loading, and classes without a target."""

from __future__ import annotations

import inspect
from typing import Any

from torch.utils.data import ConcatDataset, IterableDataset, Subset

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


class _NewOptimizer(Observer):
    def intercept(self, reporter: Reporter, optimizer: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not _has_target(type(optimizer), "step"):
            reporter.leave_alone("optimizers", type(optimizer))
        return self.original(optimizer, *args, **kwargs)


class _NewPass(Observer):
    def intercept(self, reporter: Reporter, iterator: Any, /, loader: Any) -> Any:
        dataset = loader.dataset
        while type(dataset) in (Subset, ConcatDataset):
            dataset = dataset.dataset if type(dataset) is Subset else dataset.datasets[0]
        method = "__iter__" if isinstance(dataset, IterableDataset) else "__getitem__"
        # What MONAI's data sets run is listed under their transforms, and torch's and Python's only index.
        package = str(getattr(getattr(type(dataset), method, None), "__module__", "torch")).partition(".")[0]
        if package not in ("torch", "monai") and not _has_target(type(dataset), method):
            reporter.leave_alone("loaders", type(dataset))
        return self.original(iterator, loader)


def _has_target(kind: type, method: str) -> bool:
    functions = (vars(base)[method] for base in kind.__mro__ if method in vars(base))
    return any(hasattr(inspect.unwrap(each, stop=lambda f: hasattr(f, "original")), "original") for each in functions)


_NewOptimizer("torch.optim.optimizer:Optimizer.__init__")
_NewPass("torch.utils.data.dataloader:_BaseDataLoaderIter.__init__")
Timer("torch.autograd:backward", "backward")
Timer("torch.utils.data.dataloader:_BaseDataLoaderIter.__next__", "loaders")
