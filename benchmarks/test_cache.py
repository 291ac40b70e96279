"""Filling the memory cache from NIfTI files."""

import functools
import gzip
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import monai.data
import pytest

import fastcore.data
from benchmarks.scans import KEYS, assert_same_sample, files, pipeline

TITLE = "Filling the memory cache"
PACKAGES = {"fastcore": fastcore.data, "MONAI": monai.data}
# volumes, their shape, and the files' suffix
CASES = {
    "Fill 8 of 48^3": (8, (48,) * 3, ".nii.gz"),
    "Fill 80 of 48^3": (80, (48,) * 3, ".nii.gz"),
    "Fill 4 of 128^3, uncompressed": (4, (128,) * 3, ".nii"),
}
CONTENDERS = [*PACKAGES, "floor"]
DEVICES = ["cpu"]


def filled(package, count, shape, suffix):
    items = [files(shape, suffix) | {"case": index} for index in range(count)]  # equal items would be cached once
    return package.CacheDataset(items, pipeline(), progress=False, num_workers=2)


def read(count, shape, suffix):
    """The files' bytes, decompressed, on as many threads."""
    unpack = gzip.decompress if suffix.endswith(".gz") else bytes
    with ThreadPoolExecutor(2) as pool:
        return list(pool.map(lambda path: unpack(Path(path).read_bytes()), [*files(shape, suffix).values()] * count))


@functools.lru_cache(maxsize=1)
def contenders(case):
    runs = {name: functools.partial(filled, package, *CASES[case]) for name, package in PACKAGES.items()}
    assert_same_sample(*(run()[0] for run in runs.values()))
    return runs | {"floor": functools.partial(read, *CASES[case])}


def test_cache(race, entry):
    case, _, contender = entry
    race(contenders(case)[contender])


@pytest.mark.parametrize("count", [8, 80])
@pytest.mark.parametrize("contender", PACKAGES)
def test_cache_bytes(report, count, contender):
    dataset = filled(PACKAGES[contender], count, (48,) * 3, ".nii.gz")
    arrays = (item[key] for item in dataset._cache for key in KEYS)
    size = dataset.cache_info().nbytes if contender == "fastcore" else sum(array.nbytes for array in arrays)
    report(f"MB in a cache of {count} of 48^3", contender, size / 1e6)
    assert size >= count * 48**3 * 6
