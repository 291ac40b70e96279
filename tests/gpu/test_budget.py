"""A cache on the GPU keeps to its budget, as torch's allocator counts it."""

import pytest
import torch

from fastcore.data import CacheDataset, ThreadDataLoader, _budget

COUNT = 8


@pytest.fixture
def items(gpu):
    # 32 MiB: the allocator gives each its own segment, with nothing added.
    return [{"image": torch.randn(1, 128, 256, 256)} for _ in range(COUNT)]


def filled(gpu, items, **options):
    """How many items are on the GPU. The cache must give back all, and take the memory that it says it does."""
    device, size = gpu.device, items[0]["image"].nbytes
    before = torch.cuda.memory_allocated()
    dataset = CacheDataset(items, device=device, progress=False, **options)
    info = dataset.cache_info()
    held = COUNT - info.spilled
    assert (info.items, info.nbytes, info.bytes_by_device.get(device, 0)) == (COUNT, COUNT * size, held * size)
    assert torch.cuda.memory_allocated() - before == held * size
    torch.cuda.set_per_process_memory_fraction(1.0)  # the batches need room too
    for batch, item in zip(ThreadDataLoader(dataset), items, strict=True):
        assert (batch["image"].device, batch["image"].shape[1:]) == (torch.device(device), item["image"].shape)
        assert torch.equal(batch["image"][0].cpu(), item["image"])
    return held


def test_cache_bytes_is_the_limit(gpu, items):
    assert filled(gpu, items, cache_bytes=4 * items[0]["image"].nbytes - 1) == 3


def test_the_default_is_a_share_of_the_free_memory(gpu, items, monkeypatch):
    free = torch.cuda.mem_get_info()[0]
    monkeypatch.setattr(_budget, "FREE_SHARE", 2.5 * items[0]["image"].nbytes / free)
    assert filled(gpu, items) == 2


def test_running_out_of_memory_moves_items_to_the_host(gpu, items):
    room = torch.cuda.memory_reserved() + 4.5 * items[0]["image"].nbytes
    torch.cuda.set_per_process_memory_fraction(room / torch.cuda.mem_get_info()[1])
    try:
        assert 0 < filled(gpu, items) < COUNT
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
