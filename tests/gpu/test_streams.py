"""The loader makes batches on a stream of its own. Whichever stream lags, the other must wait for it."""

import itertools

import pytest
import torch
from monai import transforms as T
from monai.data import list_data_collate

from fastcore.data import CacheDataset, DataLoader, DataLoaderX, ThreadDataLoader

COUNT, NUMBERS = 16, itertools.count(0.5)


@pytest.mark.parametrize("kind", [DataLoader, ThreadDataLoader, DataLoaderX])
@pytest.mark.parametrize("cache", ["host", "device", "spilled"])
@pytest.mark.parametrize("slow", ["producer", "consumer"])
def test_each_batch_is_whole_when_it_is_read(gpu, kind, cache, slow):
    """A slow producer shows a missing wait for the batch. A slow consumer shows memory that is reused too soon."""
    # Memory that an earlier case left behind must not hold the right numbers.
    side, values = 64, [next(NUMBERS) for _ in range(COUNT)]
    items = [{"image": torch.full((1, side, side, side), value)} for value in values]
    place = {"host": {}, "device": {"device": gpu.device}, "spilled": {"device": gpu.device, "cache_bytes": 0}}[cache]
    dataset = CacheDataset(items, [T.RandFlipd("image", 0.5)], progress=False, **place)

    def lagging(samples):
        gpu.stall()
        return list_data_collate(samples)

    collate, seen = lagging if slow == "producer" else list_data_collate, []
    for batch in kind(dataset, collate_fn=collate, device=gpu.device):
        if slow == "consumer":
            gpu.stall()
        image = batch.pop("image").as_tensor()
        assert image.device == torch.device(gpu.device)
        seen.append(torch.stack(image.aminmax()))
        del image
    assert torch.equal(torch.stack(seen).cpu(), torch.tensor(values)[:, None].expand(-1, 2))
