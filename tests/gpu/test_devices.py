"""A process that uses one of several GPUs leaves the others alone, as each rank of a job must."""

import pytest
import torch
from monai import transforms as T

from fastcore.data import BackgroundGenerator, CacheDataset, DataLoader, ThreadDataLoader
from fastcore.training import create_checkpoint, load_checkpoint
from tests.support import python

EVERY_OP = """
from tests.gpu.calls import CALLS, results
from tools import cuda_standin
for op in CALLS:
    results(op, "cuda:1")
    assert (cuda_standin.contexts(), cuda_standin.counters().peer_copies) == ([1], 0), op
print(len(CALLS))
"""


def test_no_op_makes_a_context_on_another_device(second_gpu, counters):
    assert int(python(EVERY_OP).stdout) > 0


@pytest.mark.parametrize("workers", [0, 2, None], ids=["prefetch", "workers", "BackgroundGenerator"])
def test_a_loaders_threads_select_the_callers_device(second_gpu, workers):
    with torch.cuda.device(second_gpu):
        if workers is None:
            devices = BackgroundGenerator(torch.cuda.current_device() for _ in range(4))
        else:
            options = {"num_workers": workers, "use_thread_workers": True}
            devices = ThreadDataLoader(range(4), collate_fn=lambda _: torch.cuda.current_device(), **options)
        assert list(devices) == [1] * 4


def test_a_cache_on_one_device_feeds_another(gpu, second_gpu):
    items = [{"image": torch.rand(1, 5, 6, 7)} for _ in range(3)]
    dataset = CacheDataset(items, [T.RandFlipd("image", 1.0, 0)], device=second_gpu, progress=False)
    for batch, item in zip(DataLoader(dataset, device=gpu.device), items, strict=True):
        assert torch.equal(batch["image"][0], item["image"].flip(1).to(gpu.device))


def test_a_checkpoints_random_numbers_follow_the_current_device(gpu, second_gpu):
    model, loader = torch.nn.Linear(1, 1), DataLoader([0])
    with torch.cuda.device(second_gpu):
        torch.rand(3, device="cuda")
        checkpoint = create_checkpoint(model, None, 0, loader=loader)
        expected = torch.rand(3, device="cuda")
    load_checkpoint(checkpoint, model, loader=loader)
    assert torch.equal(torch.rand(3, device=gpu.device).cpu(), expected.cpu())
