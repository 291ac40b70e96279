"""One augmented batch from a filled cache, collation included."""

import dataclasses
import functools
import itertools
import threading

import monai.data
import numpy as np
import torch
from monai import transforms as T

import fastcore.data
from benchmarks.scans import KEYS, files

TITLE = "Augmentation, one batch"
INDEX_KEYS = {"fg_indices_key": "label_fg_indices", "bg_indices_key": "label_bg_indices"}


def intensity():
    return [T.RandScaleIntensityd("image", 0.1, 0.5), T.RandShiftIntensityd("image", 0.1, prob=0.5)]


def patches(side, tuned, axes=3):
    crop = T.RandCropByPosNegLabeld(KEYS, "label", side, num_samples=4, **INDEX_KEYS if tuned else {})
    flips = [T.RandFlipd(KEYS, 0.5, axis) for axis in range(axes)]
    return [*[T.FgBgToIndicesd("label")] * tuned, crop, *flips, T.RandRotate90d(KEYS, 0.5), *intensity()]


def warps(size, tuned):
    ranges = {"rotate_range": np.pi / 12, "translate_range": (12, 12), "scale_range": (0.1, 0.1)}
    distort = T.RandGridDistortiond(KEYS, prob=0.5, distort_limit=0.05, mode="nearest", padding_mode="reflection")
    dropout = T.RandCoarseDropoutd(KEYS, 5, (1, 1, 1), fill_value=0.0, max_holes=8, max_spatial_size=12, prob=0.5)
    return [
        T.RandSpatialCropd(KEYS, size),
        T.Lambdad("image", lambda x: x / x.max()),
        *(T.RandFlipd(KEYS, 0.5, axis) for axis in range(2)),
        T.RandAffined(KEYS, prob=0.5, mode="nearest", padding_mode="reflection", **ranges),
        T.OneOf([distort, dropout]),
        *intensity(),
    ]


# pipeline, crop, volumes' shape, mask channels, volumes per batch
CASES = {
    "Patches: 2x4 of 96^3 from 160x160x128": (patches, 96, (160, 160, 128), 1, 2),
    "Warps: 4 of 192x192x80, 3 masks": (warps, (192, 192, 80), (224, 224, 96), 3, 4),
    "Small: 2x4 of 32^3 from 36x50x36": (patches, 32, (36, 50, 36), 1, 2),
    "Patches: 20x4 of 96^3": (patches, 96, (160, 160, 128), 1, 20),
    "Patches: 1x4 of 5^2 from 7x9": (functools.partial(patches, axes=2), 5, (7, 9), 1, 1),
    "Patches: 2x4 of 33^3, 100 masks": (patches, 33, (37, 41, 43), 100, 2),
    "Patches: 2x4 of 96^3, one thread": (patches, 96, (160, 160, 128), 1, 2),
}
CONTENDERS = ["fastcore", "MONAI", "MONAI tuned", "MONAI lazy", "fastcore untracked", "floor"]


def scans(shape, channels, device):
    """With the metadata of a NIfTI file, since collating that is part of the cost."""
    meta = T.LoadImage(ensure_channel_first=True)(files((4,) * len(shape), ".nii")["image"]).meta
    torch.manual_seed(0)
    ball = sum((axis - 0.5) ** 2 for axis in torch.meshgrid(*(torch.linspace(0, 1, n) for n in shape), indexing="ij"))
    pairs = (
        (torch.rand(1, *shape), torch.stack([ball < 0.05 * (c + 1) for c in range(channels)]).float()) for _ in range(4)
    )
    return [
        {key: monai.data.MetaTensor(t.to(device), meta=dict(meta)) for key, t in zip(KEYS, pair, strict=True)}
        for pair in pairs
    ]


class InlineLoader(fastcore.data.DataLoader):
    """Makes each batch when it is asked for, as MONAI's does.

    With a GPU cache, fastcore's own works ahead on a thread. That would be timed as the next contender's work, and
    under that contender's `set_track_meta`.
    """

    def _options(self, cache_device):
        return dataclasses.replace(super()._options(cache_device), stream=None)


def batches(name, items, pipeline, crop, batch_size):
    tracked = "tuned" not in name and "untracked" not in name
    package = fastcore.data if "fastcore" in name else monai.data
    items = items if tracked else [{key: value.as_tensor() for key, value in item.items()} for item in items]
    monai.data.set_track_meta(tracked)
    torch.manual_seed(0)
    compose = T.Compose(pipeline(crop, "tuned" in name), lazy="lazy" in name)
    dataset = package.CacheDataset(items, compose, progress=False, copy_cache=tracked)
    kind = InlineLoader if "fastcore" in name else monai.data.DataLoader
    loader = iter(kind(dataset, batch_size=batch_size, sampler=itertools.cycle(range(4))))
    monai.data.set_track_meta(True)

    def run():
        monai.data.set_track_meta(tracked)
        try:
            return next(loader)
        finally:
            monai.data.set_track_meta(True)

    return run


@functools.lru_cache(maxsize=1)
def contenders(case, device):
    pipeline, crop, shape, channels, batch_size = CASES[case]
    items = scans(shape, channels, device)
    runs = {name: batches(name, items, pipeline, crop, batch_size) for name in CONTENDERS[:-1]}
    first = {
        name: [torch.as_tensor(t).as_subclass(torch.Tensor) for t in map(run().get, KEYS)] for name, run in runs.items()
    }
    # Lazy resampling merges steps, and so gives other values.
    for name in runs.keys() - {"MONAI lazy"}:
        assert all(
            (a - b).abs().gt(1e-5).float().mean() < 1e-3 for a, b in zip(first[name], first["MONAI"], strict=True)
        )
    pairs = list(zip(first["fastcore"], first["MONAI"], strict=True))
    return runs | {"floor": lambda: [out.copy_(tensor) for out, tensor in pairs]}


def test_augment(race, entry):
    case, device, contender = entry
    race(contenders(case, device)[contender])
    assert "fastcore-prefetch" not in [thread.name for thread in threading.enumerate()]
