"""The private methods of MONAI that `fastcore.patch` replaces, and the stock functions, bound at import."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from fastcore._compat.datasets import CacheDataset

FILL_CACHE = "_fill_cache"


class WithEachLoadedItem:
    """Stands for a `CacheDataset` in `fill_cache`, and passes each item through a function as soon as it is loaded."""

    def __init__(self, dataset: CacheDataset, function: Callable[[Any], Any]) -> None:
        self._dataset, self._function = dataset, function

    def __getattr__(self, name: str) -> Any:
        return getattr(self._dataset, name)

    def _load_cache_item(self, idx: int) -> Any:
        return self._function(self._dataset._load_cache_item(idx))
