"""The slow steps of nnU-Net's preprocessing besides resampling: the mask for cropping, and the places of labels."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from fastcore._targets.labelling import Runs, as_label_array, holes
from fastcore._targets.nnunet.resampling import as_tensor
from fastcore._targets.target import Reporter, Target, Unsupported


class NonzeroMask(Target):
    part = "preprocessing"

    def run(self, reporter: Reporter, /, data: Any) -> np.ndarray:
        if type(data) is not np.ndarray or data.ndim not in (3, 4) or not data.size:
            raise Unsupported("the data is not an array with channels and two or three axes")
        mask = np.not_equal(data[0], 0, order="C")
        for channel in data[1:]:
            mask |= channel != 0
        if all(mask.take([0, -1], axis).all() for axis in range(mask.ndim)):  # no zero is connected to the border
            mask.fill(True)
        elif min(mask.shape) > 2:  # otherwise every voxel is on the border
            mask[holes(mask, connectivity=1)] = True
        return mask


class ForegroundLocations(Target):
    """Draws as stock does, but finds the drawn voxels among runs of equal labels, and lists no others."""

    part = "preprocessing"

    def name(self, /, *args: Any, **kwargs: Any) -> str:
        return "sample_foreground_locations"

    def run(
        self,
        reporter: Reporter,
        /,
        seg: np.ndarray,
        classes_or_regions: Sequence[Any],
        seed: int = 1234,
        verbose: bool = False,
        min_num_samples: int = 10000,
        min_percent_coverage: float = 0.01,
    ) -> dict[Any, Any]:
        runs, random = Runs(as_label_array(as_tensor(seg))), np.random.RandomState(seed)
        locations: dict[Any, Any] = {}
        for region in classes_or_regions:
            key = tuple(map(int, region)) if isinstance(region, (tuple, list)) else int(region)
            own = np.concatenate([np.flatnonzero(runs.values == label) for label in np.atleast_1d(key)])
            if not len(own):
                locations[key] = []
                continue
            ends = runs.lengths[own].cumsum()
            total = int(ends[-1])
            count = max(min(min_num_samples, total), math.ceil(total * min_percent_coverage))
            drawn = random.choice(total, count, replace=False)
            shifts = runs.starts[own] + runs.lengths[own] - ends
            voxels = drawn + shifts[ends.searchsorted(drawn, side="right")]
            locations[key] = np.stack(np.unravel_index(voxels, seg.shape), axis=1)
            if verbose:
                print(region, count)
        return locations


NonzeroMask("nnunetv2.preprocessing.cropping.cropping:create_nonzero_mask")
ForegroundLocations(
    "nnunetv2.preprocessing.preprocessors.default_preprocessor:DefaultPreprocessor._sample_foreground_locations"
)
