"""NIfTI files, and the transforms that the caches' benchmarks run on them."""

import functools
import tempfile
from pathlib import Path

import nibabel
import numpy as np
import torch
from monai import transforms

KEYS = ("image", "label")

folder = tempfile.TemporaryDirectory()


@functools.cache
def files(shape, suffix):
    rng, paths = np.random.default_rng(0), {key: str(Path(folder.name, f"{key}{shape}{suffix}")) for key in KEYS}
    for key, array in zip(
        KEYS, (rng.normal(size=shape).astype("f4"), rng.integers(3, size=shape, dtype="u1")), strict=True
    ):
        nibabel.save(nibabel.Nifti1Image(array, np.eye(4)), paths[key])
    return paths


def pipeline(keys=KEYS):
    """An image and a two-channel float mask."""
    masks = transforms.Lambdad("label", lambda t: torch.cat([t == 1, t == 2]).float(), allow_missing_keys=True)
    return [transforms.LoadImaged(keys, ensure_channel_first=True), transforms.NormalizeIntensityd("image"), masks]
