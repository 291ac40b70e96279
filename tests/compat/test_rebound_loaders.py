"""The loaders and caches work, and fuse, after a program rebinds the stock classes' names to fastcore's."""

import sys

import monai.data
import pytest
import torch
from monai import transforms

import fastcore.data
from fastcore._compat import datasets as stock

DROP_INS = {
    stock.CacheDataset: fastcore.data.CacheDataset,
    stock.PersistentDataset: fastcore.data.PersistentDataset,
    stock.MonaiDataLoader: fastcore.data.DataLoader,
    stock.ThreadDataLoader: fastcore.data.ThreadDataLoader,
    stock.TorchDataLoader: fastcore.data.DataLoaderX,
}


def rebind(monkeypatch):
    for module in [module for name, module in sys.modules.items() if name.startswith(("monai", "torch.utils.data"))]:
        for original, ours in DROP_INS.items():
            if vars(module).get(original.__name__) is original:
                monkeypatch.setattr(module, original.__name__, ours)


def batches(loader):
    return [batch["x"].tolist() for batch in loader]


def build(module, options):
    torch.manual_seed(0)
    items = [{"x": torch.rand(1, 8, 8)} for _ in range(4)]
    dataset = module.CacheDataset(items, transforms.RandSpatialCropd("x", 2), cache_num=3, progress=False)
    return module.ThreadDataLoader(dataset, batch_size=2, shuffle=True, **options)


@pytest.mark.parametrize("options", [{}, {"num_workers": 1}, {"num_workers": 1, "use_thread_workers": True}], ids=str)
def test_a_cache_and_a_loader_give_the_same_batches_and_fuse(monkeypatch, options):
    expected = batches(build(monai.data, {"num_workers": options.get("num_workers", 0)}))
    rebind(monkeypatch)
    loader = build(monai.data, options)
    assert type(loader) is fastcore.data.ThreadDataLoader
    assert batches(loader) == expected
    assert [step.fused for step in loader.explain()] == [True]


@pytest.mark.parametrize("workers", [0, 1])
def test_iterable_data_sets_and_the_disk_cache(monkeypatch, tmp_path, workers):
    rebind(monkeypatch)
    for dataset in (monai.data.IterableDataset(range(3)), monai.data.PersistentDataset(range(3), [], tmp_path)):
        for kind in (monai.data.DataLoader, torch.utils.data.DataLoader):
            assert kind in DROP_INS.values()
            assert [batch.item() for batch in kind(dataset, num_workers=workers)] == [0, 1, 2]
