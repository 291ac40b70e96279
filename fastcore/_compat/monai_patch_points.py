"""The private methods of MONAI that `fastcore.patch` replaces, and the stock functions, bound at import."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from monai.data import box_utils

from fastcore._compat.datasets import CacheDataset

SCORE_BATCH = "_compute_tensor"  # the method of a metric that scores one batch
FILL_CACHE = "_fill_cache"

fill_cache = CacheDataset._fill_cache
read_cached_sample = CacheDataset._transform

_BOX_NAMES = "batched_nms box_area box_giou box_iou box_pair_giou clip_boxes_to_image convert_box_mode"
BOX_FUNCTIONS = {name: getattr(box_utils, name) for name in (*_BOX_NAMES.split(), "non_max_suppression")}


class WithEachLoadedItem:
    """Stands for a `CacheDataset` in `fill_cache`, and passes each item through a function as soon as it is loaded."""

    def __init__(self, dataset: CacheDataset, function: Callable[[Any], Any]) -> None:
        self._dataset, self._function = dataset, function

    def __getattr__(self, name: str) -> Any:
        return getattr(self._dataset, name)

    def _load_cache_item(self, idx: int) -> Any:
        return self._function(self._dataset._load_cache_item(idx))
