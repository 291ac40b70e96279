"""A mixin that gets a trainer's loaders from its model and counts the batches to run."""

from __future__ import annotations

import math
import warnings
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

from fastcore.training._budgets import (
    MisconfigurationException,
    batch_count,
    checked_fraction,
    limit_batches,
    validation_period,
)
from fastcore.training._ranks import raise_on_all_ranks


class TrainerDataLoadingMixin:
    """Gets a trainer's loaders from its model, and computes how many batches to run and how often to validate.

    It takes no arguments. The trainer must have the attributes below. Iterable data counts as ``math.inf`` batches.

    Attributes:
        use_ddp: whether the trainer runs on several processes.
        use_ddp2: the same; either may be set.
        proc_rank: this process's rank.
        shown_warnings: a set of the warnings given so far.
        val_check_interval: the training batches between validations: a count if an int, else a fraction of an epoch.

    Example:
        >>> from types import SimpleNamespace
        >>> from fastcore.training import TrainerDataLoadingMixin
        >>> class Trainer(TrainerDataLoadingMixin):
        ...     use_ddp = use_ddp2 = False
        ...     proc_rank, shown_warnings, val_check_interval = 0, set(), 0.25
        >>> trainer = Trainer()
        >>> trainer.get_dataloaders(SimpleNamespace(train_dataloader=lambda: range(100)))
        >>> trainer.nb_training_batches, trainer.val_check_batch
        (100, 25)
    """

    use_ddp: bool
    use_ddp2: bool
    proc_rank: int
    shown_warnings: set[str]
    val_check_interval: float

    train_percent_check: float = 1.0
    val_percent_check: float = 1.0
    test_percent_check: float = 1.0

    def determine_data_use_amount(
        self, train_percent_check: float, val_percent_check: float, test_percent_check: float, overfit_pct: float
    ) -> None:
        """Store the fraction of the batches to run. Each is from 0 to 1.

        Args:
            train_percent_check, val_percent_check, test_percent_check: the fractions for training, validation and
                testing.
            overfit_pct: if positive, it replaces all three.
        """
        train = checked_fraction("train_percent_check", train_percent_check)
        val = checked_fraction("val_percent_check", val_percent_check)
        test = checked_fraction("test_percent_check", test_percent_check)
        if checked_fraction("overfit_pct", overfit_pct) > 0:
            train = val = test = overfit_pct
        self.train_percent_check, self.val_percent_check, self.test_percent_check = train, val, test

    def init_train_dataloader(self, model: Any) -> None:
        """Set ``get_train_dataloader``, ``nb_training_batches`` and ``val_check_batch``.

        Args:
            model: has ``train_dataloader()``, which is called once to count its batches.
        """
        self.get_train_dataloader: Callable[[], Any] = model.train_dataloader
        loader = self.get_train_dataloader()
        if loader is None:
            raise MisconfigurationException(f"{type(model).__name__}.train_dataloader() must return a loader; got None")
        count = batch_count(loader)
        self.is_iterable_train_dataloader = math.isinf(count)
        self.nb_training_batches = limit_batches(count, self.train_percent_check)
        self.val_check_batch = validation_period(self.val_check_interval, self.nb_training_batches, math.isinf(count))
        self._check_samplers("train", [loader])

    def init_val_dataloader(self, model: Any) -> None:
        """Set ``get_val_dataloaders`` and ``nb_val_batches``.

        Args:
            model: may have ``val_dataloader()``, which is called once and returns a loader, a list or ``None``.
        """
        self.get_val_dataloaders: Callable[[], Any] = getattr(model, "val_dataloader", _no_loader)
        self.nb_val_batches = self._count_batches("val", self.get_val_dataloaders(), self.val_percent_check)

    def init_test_dataloader(self, model: Any) -> None:
        """Set ``get_test_dataloaders`` and ``nb_test_batches``.

        Args:
            model: may have ``test_dataloader()``, which is called once and returns a loader, a list or ``None``.
        """
        self.get_test_dataloaders: Callable[[], Any] = getattr(model, "test_dataloader", _no_loader)
        self.nb_test_batches = self._count_batches("test", self.get_test_dataloaders(), self.test_percent_check)

    def get_dataloaders(self, model: Any) -> None:
        """Run the three ``init_`` methods. Under DDP the ranks then wait for each other, and all raise if one failed.

        Args:
            model: has ``train_dataloader()``, and may have ``val_dataloader()`` and ``test_dataloader()``.
        """
        with raise_on_all_ranks("building its loaders") if self.use_ddp or self.use_ddp2 else nullcontext():
            self.init_train_dataloader(model)
            self.init_val_dataloader(model)
            self.init_test_dataloader(model)

    def _count_batches(self, kind: str, given: Any, fraction: float) -> float:
        loaders = [one for one in (given if isinstance(given, (list, tuple)) else [given]) if one is not None]
        self._check_samplers(kind, loaders)
        return limit_batches(sum(map(batch_count, loaders)), fraction)

    def _check_samplers(self, kind: str, loaders: list[Any]) -> None:
        if not (self.use_ddp or self.use_ddp2) or self.proc_rank != 0 or all(map(_is_distributed, loaders)):
            return
        message = (
            f"{kind}_dataloader() returned a loader without a distributed sampler, so every rank reads all of the "
            "data unless the data set splits itself; pass sampler=DistributedSampler(dataset)"
        )
        if message not in self.shown_warnings:
            self.shown_warnings.add(message)
            warnings.warn(message, stacklevel=3)


def _no_loader() -> None:
    return None


def _is_distributed(part: Any) -> bool:
    """Whether a loader or sampler, or a sampler inside it, splits the data among the ranks."""
    if hasattr(part, "num_replicas") and hasattr(part, "rank"):
        return True
    dataset = getattr(part, "dataset", None)
    if any(hasattr(cases, "world_size") for cases in (dataset, getattr(dataset, "data", None))):  # from shard()
        return True
    inner = (getattr(part, name, None) for name in ("sampler", "batch_sampler"))
    return any(_is_distributed(one) for one in inner if one is not None and one is not part)
