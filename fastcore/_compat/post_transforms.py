"""The stock post-processing transforms, bound at import, and one behaviour of theirs that depends on versions."""

import functools
import warnings

import numpy as np
from monai.transforms.post.array import (
    Activations,
    AsDiscrete,
    FillHoles,
    KeepLargestConnectedComponent,
    RemoveSmallObjects,
)
from monai.transforms.post.dictionary import (
    Activationsd,
    AsDiscreted,
    FillHolesd,
    KeepLargestConnectedComponentd,
    RemoveSmallObjectsd,
)
from monai.transforms.utils import has_morphology

__all__ = [
    "Activations",
    "Activationsd",
    "AsDiscrete",
    "AsDiscreted",
    "FillHoles",
    "FillHolesd",
    "KeepLargestConnectedComponent",
    "KeepLargestConnectedComponentd",
    "RemoveSmallObjects",
    "RemoveSmallObjectsd",
    "removes_objects_of_min_size",
]


@functools.cache
def removes_objects_of_min_size() -> bool:
    """Whether MONAI removes an object of exactly `min_size` voxels. It does since scikit-image 0.26."""
    if not has_morphology:  # MONAI's transform cannot run, so answer as it would once scikit-image is installed
        return True
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # scikit-image has renamed the argument
        return not RemoveSmallObjects(min_size=2)(np.array([[1, 1, 0]])).any()
