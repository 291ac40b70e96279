import functools
import tempfile
from pathlib import Path

import nibabel
import numpy as np
from monai import transforms as T

from tests.lazy.harness import KEYS, SHAPES, Case, volume

FOLDER = tempfile.TemporaryDirectory()


@functools.cache
def files(rank, seed):
    random, names = np.random.RandomState(seed), {}
    for key, dtype in zip(KEYS, (np.int16, np.uint8), strict=True):
        names[key] = str(Path(FOLDER.name, f"{key}-{rank}-{seed}.nii.gz"))
        nibabel.save(
            nibabel.Nifti1Image(random.randint(99, size=SHAPES[rank]).astype(dtype), np.diag([-2, 1, 3, 1])), names[key]
        )
    return names


def channel_last(rank, seed):
    item = volume(SHAPES[rank], seed)
    for key in KEYS:
        item[key].meta["original_channel_dim"] = -1
    return item


def loading(build, key=None):
    return Case(build, item=lambda *args: files(*args)[key] if key else dict(files(*args)), combines=False)


CASES = {
    "load": loading(lambda rank: [T.LoadImaged(KEYS), T.EnsureChannelFirstd(KEYS), T.RandFlipd(KEYS, 0.5)]),
    "load with metadata": loading(lambda rank: T.LoadImaged(KEYS, image_only=False, ensure_channel_first=True)),
    "load, array": loading(lambda rank: [T.LoadImage(dtype=None), T.EnsureChannelFirst()], "image"),
    "channel last": Case(lambda rank: T.EnsureChannelFirstd(KEYS, channel_dim=-1), item=channel_last, combines=False),
}
