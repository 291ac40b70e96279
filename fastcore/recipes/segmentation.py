"""Builds a segmentation run's data sets, loaders, optimizer and schedule from a flat configuration.

``cfg`` may be a namespace, a dataclass or a mapping. A missing or invalid key raises an error that names it.
"""

from __future__ import annotations

from collections.abc import Sized
from typing import Any

import torch

from fastcore import _config
from fastcore.data import CacheDataset, DataLoader, ThreadDataLoader
from fastcore.losses import DiceBceMultilabelLoss
from fastcore.optim import SGD, Adam, lr_scheduler
from fastcore.training import create_checkpoint

__all__ = [
    "DiceBceMultilabelLoss",
    "create_checkpoint",
    "get_optimizer",
    "get_scheduler",
    "get_train_dataloader",
    "get_train_dataset",
    "get_val_dataloader",
    "get_val_dataset",
    "get_val_org_dataset",
]


def get_train_dataset(cfg: Any) -> CacheDataset:
    """Build the cached training data set.

    Args:
        cfg: has the cases in ``data_json["train"]``, ``train_transforms``, ``train_cache_rate``, and ``num_workers``
            threads to fill the cache. With ``gpu_cache`` the cache is on ``device``, by default a GPU if there is one.

    Returns:
        A ``fastcore.data.CacheDataset``.
    """
    return _dataset(cfg, "train", "train_transforms", "gpu_cache")


def get_val_dataset(cfg: Any) -> CacheDataset:
    """Build the cached validation data set.

    Args:
        cfg: has the cases in ``data_json["val"]``, ``val_transforms``, ``val_cache_rate``, and ``num_workers``
            threads to fill the cache. With ``val_gpu_cache`` the cache is on ``device``, by default a GPU if
            there is one.

    Returns:
        A ``fastcore.data.CacheDataset``.
    """
    return _dataset(cfg, "val", "val_transforms", "val_gpu_cache")


def get_val_org_dataset(cfg: Any) -> CacheDataset:
    """Build the cached validation data set with a second set of transforms, such as for the original spacing.

    Args:
        cfg: has the cases in ``data_json["val"]``, ``org_val_transforms``, ``val_cache_rate``, and ``num_workers``
            threads to fill the cache. With ``val_gpu_cache`` the cache is on ``device``, by default a GPU if
            there is one.

    Returns:
        A ``fastcore.data.CacheDataset``.
    """
    return _dataset(cfg, "val", "org_val_transforms", "val_gpu_cache")


def get_train_dataloader(train_dataset: Any, cfg: Any) -> DataLoader | ThreadDataLoader:
    """Build the training loader, which shuffles and drops an incomplete last batch.

    Args:
        train_dataset: the data set. It must fill at least one batch.
        cfg: has ``batch_size``, ``gpu_cache`` and ``num_workers``.

    Returns:
        With ``gpu_cache`` a ``ThreadDataLoader``, and otherwise a ``DataLoader`` with ``num_workers`` processes.
    """
    if isinstance(train_dataset, Sized):
        _steps_per_epoch(cfg, len(train_dataset))
    return _loader(train_dataset, cfg, "batch_size", "gpu_cache", training=True)


def get_val_dataloader(val_dataset: Any, cfg: Any) -> DataLoader | ThreadDataLoader:
    """Build the validation loader, which gives every case in order.

    Args:
        val_dataset: the data set.
        cfg: has ``val_batch_size``, ``val_gpu_cache`` and ``num_workers``.

    Returns:
        With ``val_gpu_cache`` a ``ThreadDataLoader``, and otherwise a ``DataLoader`` with ``num_workers`` processes.
    """
    return _loader(val_dataset, cfg, "val_batch_size", "val_gpu_cache", training=False)


def get_optimizer(model: torch.nn.Module, cfg: Any) -> Adam:
    """Build the optimizer.

    Args:
        model: all its parameters are optimized.
        cfg: has ``lr`` and ``weight_decay``.

    Returns:
        A ``fastcore.optim.Adam``.
    """
    return Adam(model.parameters(), lr=_config.number(cfg, "lr"), weight_decay=_config.number(cfg, "weight_decay"))


def get_scheduler(cfg: Any, optimizer: torch.optim.Optimizer, total_steps: int) -> torch.optim.lr_scheduler.LRScheduler:
    """Build a learning-rate schedule that advances at every batch.

    Args:
        cfg: has ``batch_size`` and ``lr_mode``. ``"cosine"`` anneals to ``min_lr`` over ``epochs``.
            ``"warmup_restart"`` anneals to ``min_lr`` and restarts every ``restart_epoch`` epochs.
            ``"warmup_cosine"`` warms up for ``warmup_steps``, and reaches 0 after ``epochs``.
        optimizer: the optimizer to schedule.
        total_steps: despite its name, the number of training samples.

    Returns:
        The scheduler. For a fastcore optimizer it is fused: ``optimizer.step()`` advances it, and
        ``scheduler.step()`` does nothing.
    """
    mode = _config.one_of(cfg, "lr_mode", ("cosine", "warmup_restart", "warmup_cosine"))
    epochs = _config.integer(cfg, "restart_epoch" if mode == "warmup_restart" else "epochs")
    steps, fused = epochs * _steps_per_epoch(cfg, total_steps), isinstance(optimizer, (Adam, SGD))
    if mode == "warmup_cosine":
        return lr_scheduler.WarmupCosineSchedule(optimizer, _config.integer(cfg, "warmup_steps", 0), steps, fused=fused)
    floor = _config.number(cfg, "min_lr")
    if mode == "cosine":
        return lr_scheduler.CosineAnnealingLR(optimizer, steps, eta_min=floor, fused=fused)
    return lr_scheduler.CosineAnnealingWarmRestarts(optimizer, steps, eta_min=floor, fused=fused)


def _dataset(cfg: Any, split: str, transforms_key: str, gpu_cache_key: str) -> CacheDataset:
    cases = _config.lookup(cfg, f"data_json.{split}")
    if isinstance(cases, (str, dict)) or not isinstance(cases, Sized):
        raise _config.ConfigError(f"cfg.data_json.{split} must be a list of cases; got a {type(cases).__name__}")
    return CacheDataset(
        cases,
        _config.lookup(cfg, transforms_key),
        cache_rate=_config.number(cfg, f"{split}_cache_rate", maximum=1),
        num_workers=_config.integer(cfg, "num_workers", 0),
        copy_cache=False,
        device=_device(cfg) if _config.flag(cfg, gpu_cache_key, False) else None,
    )


def _device(cfg: Any) -> torch.device | None:
    given = _config.lookup(cfg, "device", None)
    if given in (None, ""):
        return torch.device("cuda") if torch.cuda.is_available() else None
    try:
        return torch.device(f"cuda:{given}" if str(given).isdecimal() else given)
    except (RuntimeError, TypeError):
        raise _config.ConfigError(f"cfg.device must be one device, such as 'cpu' or 'cuda:0'; got {given!r}") from None


def _loader(
    dataset: Any, cfg: Any, batch_size_key: str, gpu_cache_key: str, training: bool
) -> DataLoader | ThreadDataLoader:
    options: dict[str, Any] = {
        "batch_size": _config.integer(cfg, batch_size_key),
        "shuffle": training,
        "drop_last": training,
    }
    if _config.flag(cfg, gpu_cache_key):
        return ThreadDataLoader(dataset, num_workers=0, **options)
    return DataLoader(dataset, num_workers=_config.integer(cfg, "num_workers", 0), **options)


def _steps_per_epoch(cfg: Any, samples: int) -> int:
    batch_size = _config.integer(cfg, "batch_size")
    if samples < batch_size:
        raise _config.ConfigError(
            f"cfg.batch_size is {batch_size}, but there are only {samples} training samples, so an epoch would have "
            "no full batch; lower it, or add samples"
        )
    return int(samples // batch_size)
