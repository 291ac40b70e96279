"""MONAI's caches and loaders: the same batches, in less memory, resumable, with no error lost."""

from fastcore import _moved  # noqa: F401
from fastcore.data._cache import CacheDataset, CacheInfo
from fastcore.data._loader import DataLoader, DataLoaderX, ThreadDataLoader
from fastcore.data._loading.prefetch import BackgroundGenerator
from fastcore.data._persistent import PersistentDataset
from fastcore.data._shard import ValidationSampler, shard

__all__ = [
    "BackgroundGenerator",
    "CacheDataset",
    "CacheInfo",
    "DataLoader",
    "DataLoaderX",
    "PersistentDataset",
    "ThreadDataLoader",
    "ValidationSampler",
    "shard",
]
