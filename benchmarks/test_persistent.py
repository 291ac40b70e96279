"""Hits in the disk cache, on entries of 20 MB, unless stated, that are in the operating system's page cache."""

import functools
import itertools
from pathlib import Path

import monai.data
import torch
from monai import transforms

import fastcore.data
from benchmarks.scans import KEYS, files, folder, pipeline

# keys, shape, and the size of a random crop. Four samples are held at once, as for collation.
IMAGE, BOTH = (KEYS[:1], (172, 172, 170)), (KEYS, (128, 128, 102))
CASES = {
    "Disk hits, 4 images": (*IMAGE, None),
    "Disk hits, 4 images with masks": (*BOTH, None),
    "Disk hits, 4 images with masks, cropped to 64^3": (*BOTH, 64),
    "Disk hits, 4 images of 43 MB": (KEYS[:1], (220,) * 3, None),
}
# By default MONAI drops the metadata, which fastcore always keeps.
KINDS = {
    "fastcore": fastcore.data.PersistentDataset,
    "MONAI": monai.data.PersistentDataset,
    "MONAI, metadata": functools.partial(monai.data.PersistentDataset, track_meta=True, weights_only=False),
}
CONTENDERS = list(KINDS)
DEVICES = ["cpu"]
ITEMS = 8  # together they outgrow the CPU's cache


@functools.lru_cache(maxsize=1)
def contenders(case):
    keys, shape, crop = CASES[case]
    items = [{key: files(shape, ".nii")[key] for key in keys} | {"case": index} for index in range(ITEMS)]
    datasets = {}
    for name, kind in KINDS.items():
        steps = transforms.Compose(pipeline(keys) + [transforms.RandSpatialCropd(keys, crop)] * bool(crop))
        datasets[name] = kind(items, steps.set_random_state(0), Path(folder.name, name))
    for index in [*range(ITEMS)] * 2:
        ours, *others = (dataset[index] for dataset in datasets.values())
        assert all(torch.equal(ours[key], other[key]) for other in others for key in keys)
    return datasets


def test_hit(race, entry):
    case, _, contender = entry
    dataset, turn = contenders(case)[contender], itertools.cycle(range(ITEMS))
    race(lambda: [dataset[next(turn)] for _ in range(4)], memory=False)
