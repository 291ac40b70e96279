"""The private hooks by which fastcore reads a NIfTI file's voxels, and leaves its header to MONAI and nibabel."""

from __future__ import annotations

from collections.abc import Callable
from operator import attrgetter
from typing import Any

import numpy as np
from monai.data.image_reader import NibabelReader

array_loader = attrgetter("_loader")  # the LoadImage in a LoadImaged


class DelegatingNibabelReader(NibabelReader):
    """A copy of a reader that gets each nibabel image's array from a function."""

    def __init__(self, original: NibabelReader, get_array: Callable[[Any], np.ndarray]) -> None:
        vars(self).update(vars(original))
        self.get_array = get_array

    def _get_array_data(self, img: Any, filename: Any = None) -> np.ndarray:
        return self.get_array(img)
