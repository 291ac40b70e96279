"""What a threaded loader costs: per batch, in the consumer's waiting, and in memory over a long epoch."""

import importlib.util
import statistics
import time

import monai.data
import pytest
import torch

import fastcore.data
from benchmarks.measure import STATUS, in_use


class PrefetchGenerator(torch.utils.data.DataLoader):
    def __iter__(self):
        return importlib.import_module("prefetch_generator").BackgroundGenerator(super().__iter__())


TITLE = "Threaded loaders, one epoch"
LOADERS = {
    "fastcore": fastcore.data.ThreadDataLoader,
    "MONAI": monai.data.ThreadDataLoader,
}
if importlib.util.find_spec("prefetch_generator"):
    LOADERS["prefetch_generator"] = PrefetchGenerator
CASES = {"1000 batches of nothing": 1000, "10 batches of nothing": 10}
CONTENDERS = [*LOADERS, "floor"]
DEVICES = ["cpu"]


def test_overhead(race, entry):
    case, _, contender = entry
    loader = LOADERS.get(contender, torch.utils.data.DataLoader)(range(CASES[case]), collate_fn=sum)
    assert list(loader) == list(range(CASES[case]))
    race(lambda: list(loader))


def test_waiting(report):
    """A batch takes 2 ms to make and 10 ms to use. Both sleep, as both would while torch computes."""
    shares = {name: [] for name in LOADERS}
    for _ in range(5):
        for name, kind in LOADERS.items():
            loader, start, busy = kind(range(100), collate_fn=lambda _: time.sleep(0.002)), time.perf_counter(), 0
            for _ in loader:
                began = time.perf_counter()
                time.sleep(0.01)
                busy += time.perf_counter() - began
            shares[name].append(100 * (1 - busy / (time.perf_counter() - start)))
    for name, values in shares.items():
        report("Percent of an epoch spent waiting", name, statistics.median(values))
        assert min(values) > 0


@pytest.mark.skipif(not STATUS.exists(), reason="reads Linux's count of resident pages")
@pytest.mark.parametrize("contender", LOADERS)
def test_memory_growth(report, contender):
    items = [{"x": torch.rand(1, 64, 64)}] * 11_000
    loader = LOADERS[contender](monai.data.Dataset(items, monai.transforms.RandFlipd("x")), shuffle=True)
    sizes = [in_use() for i, _ in enumerate(loader) if i in (999, 10_999)]
    report("MB of growth over 10,000 batches", contender, (sizes[1] - sizes[0]) / 1e6)
    assert len(sizes) == 2
