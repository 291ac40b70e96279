"""Crops from a GPU cache upload no more than the crop, and do not search their label again."""

import itertools
import math
from contextlib import nullcontext

import numpy as np
import pytest
import torch
from monai import data as monai_data
from monai import transforms as T

from fastcore._lazy import image as lazy_image
from fastcore._lazy import voxel_index
from fastcore._lazy.voxel_index import ReorientedIndex
from fastcore._targets.monai.datasets.memory_cache import held_samples
from fastcore._targets.monai.datasets.storage import arrays_of
from fastcore.data import CacheDataset, DataLoader
from tests.data.samples import Copy
from tests.lazy.harness import KEYS, SHAPES, assert_matches, volume
from tests.lazy.test_voxel_index import index_of

SIZE = 6


def reorientations():
    return [T.RandFlipd(KEYS, 0.5, 0), T.RandRotate90d(KEYS, 0.7, spatial_axes=(-2, -1)), T.RandAxisFlipd(KEYS, 0.5)]


def cached(machine, items, steps, spilled):
    limit = 0 if spilled and machine.is_cuda else None
    dataset = CacheDataset(items, [Copy(), *steps], progress=False, device=machine.device, cache_bytes=limit)
    if spilled and not machine.is_cuda:  # "cpu:0" compares as another device, and yet shows the values
        for stored in arrays_of(held_samples(dataset)):
            stored.device = torch.device("cpu", 0) if stored.values.dim() > 1 else stored.device
    return dataset


def epochs(dataset, loader=DataLoader):
    torch.manual_seed(0)  # a loader seeds the transforms from it
    return [[batch[key].as_tensor() for key in KEYS] for _ in range(3) for batch in loader(dataset)]


def monais(items, steps):
    return epochs(monai_data.CacheDataset(items, steps, progress=False), monai_data.DataLoader)


@pytest.fixture
def uploads(monkeypatch):
    """The number of voxels in each channel of what is taken from the cache's own arrays."""
    sizes, results, upload = [], [], lazy_image.upload_window

    def spy(source, *arguments):
        if any(source is result for result in results):  # on "cpu:0", which a tensor reports as "cpu"
            return source
        results.append(upload(source, *arguments))
        sizes.append(results[-1][0].numel())
        return results[-1]

    monkeypatch.setattr(lazy_image, "upload_window", spy)
    monkeypatch.setattr("fastcore._ops.gather._check_output", lambda *arguments: None)
    return sizes


@pytest.mark.parametrize("rank", [2, 3])
@pytest.mark.parametrize("before", [list, reorientations, lambda: [T.RandFlipd(KEYS, 0.5), T.BorderPadd(KEYS, 3)]])
def test_an_item_in_host_memory_uploads_only_its_crops(gpu_or_cpu, uploads, rank, before):
    items = [volume(SHAPES[rank], seed) for seed in range(2)]
    items[1]["image"] = items[1]["image"].movedim(0, -1).contiguous().movedim(-1, 0)
    steps = [*before(), T.RandSpatialCropSamplesd(KEYS, SIZE, 2), T.RandFlipd(KEYS, 0.5)]
    dataset = cached(gpu_or_cpu, items, steps, spilled=True)
    with gpu_or_cpu.no_sync() if gpu_or_cpu.is_cuda else nullcontext():
        actual = epochs(dataset)
    assert_matches(actual, monais(items, steps))
    assert len(uploads) == 3 * 2 * 2 * 2
    assert max(uploads) <= SIZE**rank


@pytest.mark.parametrize(
    "step", [T.RandRotated(KEYS, 0.4, prob=1), T.RandZoomd(KEYS, 1), T.RandStdShiftIntensityd(KEYS, 0.5, 1)], ids=type
)
def test_crops_share_one_upload_of_what_must_be_read_whole(gpu_or_cpu, uploads, step):
    items, steps = [volume(SHAPES[3])], [step, T.RandSpatialCropSamplesd(KEYS, SIZE, 4)]
    assert_matches(epochs(cached(gpu_or_cpu, items, steps, spilled=True)), monais(items, steps), atol=1e-4)
    assert uploads == [math.prod(SHAPES[3])] * 3 * 2


@pytest.mark.parametrize("rank", [2, 3])
@pytest.mark.parametrize("spilled", [False, True])
@pytest.mark.parametrize(
    "crop",
    [
        T.RandCropByPosNegLabeld(KEYS, "label", SIZE, num_samples=3),
        T.RandCropByPosNegLabeld(KEYS, "label", SIZE, num_samples=3, image_key="image", image_threshold=0.99),
        T.RandCropByLabelClassesd(KEYS, "label", SIZE, num_classes=2, num_samples=3, max_samples_per_class=9),
    ],
    ids=["positive and negative", "with an image", "classes"],
)
def test_a_label_is_searched_once_whichever_way_it_is_turned(gpu_or_cpu, uploads, monkeypatch, rank, spilled, crop):
    items, steps = [volume(SHAPES[rank], seed) for seed in range(2)], [*reorientations(), crop]
    dataset = cached(gpu_or_cpu, items, steps, spilled)
    epochs(dataset)
    monkeypatch.setattr(voxel_index, "search", None)
    with gpu_or_cpu.no_sync() if gpu_or_cpu.is_cuda else nullcontext():
        actual = epochs(dataset)
    assert_matches(actual, monais(items, steps))
    assert set(uploads) == ({SIZE**rank} if spilled else set())


@pytest.mark.parametrize(
    "step",
    [T.RandFlipd("image", 1), T.RandShiftIntensityd("image", 0.3, prob=1), T.RandSpatialCropd(KEYS, 10)],
    ids=type,
)
def test_any_other_change_is_searched_afresh(gpu_or_cpu, step):
    items = [volume(SHAPES[3])]
    steps = [step, T.RandCropByPosNegLabeld(KEYS, "label", SIZE, 0, 1, 3, image_key="image", image_threshold=0.6)]
    assert_matches(epochs(cached(gpu_or_cpu, items, steps, spilled=False)), monais(items, steps), atol=1e-6)


@pytest.mark.parametrize("kind", [index_of, np.flatnonzero])
@pytest.mark.parametrize("shape", [(3, 4, 5), (1, 2, 300)])
def test_a_reoriented_index_lists_the_moved_masks_voxels(kind, shape):
    mask = np.random.default_rng(0).random(shape) < 0.9
    mask[0, 1] = False
    index = kind(mask.ravel())
    for order, flips in itertools.product(itertools.permutations(range(3)), np.ndindex(2, 2, 2)):
        expected = np.flatnonzero(np.flip(mask.transpose(order), np.flatnonzero(flips)))
        moved = ReorientedIndex(index, shape, tuple(zip(order, flips, strict=True)), None)
        assert len(moved) == len(expected)
        assert [moved[rank] for rank in range(0, len(moved), 4)] == expected[::4].tolist()
