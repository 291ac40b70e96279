"""Hits in the disk cache, on entries of 20 MB, unless stated, that are in the operating system's page cache."""

import functools
import itertools
import shutil
import statistics
import timeit
from pathlib import Path

import monai.data
import numpy as np
import pytest
from monai import transforms

import fastcore.data
from benchmarks.scans import KEYS, assert_same_sample, files, folder, pipeline

TITLE = "Disk cache"
# keys, shape, the size of a random crop, and how many samples are held at once, as for collation
IMAGE, BOTH = (KEYS[:1], (172, 172, 170)), (KEYS, (128, 128, 102))
CASES = {
    "Disk hits, 4 images": (*IMAGE, None, 4),
    "Disk hits, 40 images": (*IMAGE, None, 40),
    "Disk hits, 4 images with masks": (*BOTH, None, 4),
    "Disk hits, 4 images with masks, cropped to 64^3": (*BOTH, 64, 4),
    "Disk hits, 4 images of 43 MB": (KEYS[:1], (220,) * 3, None, 4),
}
# By default MONAI drops the metadata, which fastcore always keeps.
KINDS = {
    "fastcore": fastcore.data.PersistentDataset,
    "MONAI": monai.data.PersistentDataset,
    "MONAI, metadata": functools.partial(monai.data.PersistentDataset, track_meta=True, weights_only=False),
}
CONTENDERS = [*KINDS, "floor"]
DEVICES = ["cpu"]
ITEMS = 8  # together they outgrow the CPU's cache


class Bytes(list):
    """Reads the files of fastcore's entries into new memory, and nothing else."""

    def __getitem__(self, index):
        return np.fromfile(super().__getitem__(index), np.uint8)


@functools.lru_cache(maxsize=1)
def contenders(case):
    keys, shape, crop, _ = CASES[case]
    items = [{key: files(shape, ".nii")[key] for key in keys} | {"case": index} for index in range(ITEMS)]
    datasets, home = {}, Path(folder.name, "caches")
    shutil.rmtree(home, ignore_errors=True)
    for name, kind in KINDS.items():
        steps = transforms.Compose(pipeline(keys) + [transforms.RandSpatialCropd(keys, crop)] * bool(crop))
        datasets[name] = kind(items, steps.set_random_state(0), home / name)
    for index in [*range(ITEMS)] * 2:
        ours, *others = (dataset[index] for dataset in datasets.values())
        for other in others:
            assert_same_sample(ours, other, keys)
    return datasets | {"floor": Bytes(sorted(Path(home, "fastcore").rglob("*.safetensors")))}


def test_hit(race, entry):
    case, _, contender = entry
    dataset, turn = contenders(case)[contender], itertools.cycle(range(ITEMS))
    race(lambda: [dataset[next(turn)] for _ in range(CASES[case][-1])])


class AddAge(transforms.Transform):
    def __init__(self, table):
        self.table = table

    def __call__(self, item):
        return item | {"age": self.table[item["case"]]["age"]}


@pytest.mark.parametrize("size", [100, 10_000])
@pytest.mark.parametrize("contender", ["fastcore", "MONAI"])
def test_hit_with_a_table_and_a_folder(report, tmp_path, contender, size):
    """A transform holds a row for each case, and every item names the folder that has a file for each."""
    (root := tmp_path / "scans").mkdir()
    for case in range(size):
        (root / str(case)).touch()
    items = [{"case": case, "root": str(root)} for case in range(size)]
    dataset = KINDS[contender](items, [AddAge({case: {"age": case} for case in range(size)})], tmp_path / "cache")
    assert dataset[7]["age"] == 7
    seconds = statistics.median(timeit.repeat(lambda: dataset[7], number=1, repeat=50))
    report(f"Milliseconds for a disk hit, with a table and a folder of {size:,} cases", contender, seconds * 1e3)
