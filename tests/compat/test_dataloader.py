"""What the loaders assume of torch's DataLoader, NumPy's generators, MONAI's cache and Lightning's loop."""

import multiprocessing
import random
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.utils.data import get_worker_info

from fastcore._compat import dataloader
from fastcore._compat.dataset_reading import CACHE
from fastcore._compat.datasets import CacheDataset, TorchDataLoader
from fastcore._compat.generators import bit_generator_of, global_generators
from fastcore._compat.lightning_fetcher import lightning_is_fetching


def test_the_index_sampler_is_the_batch_sampler_if_there_is_one():
    batched, unbatched = TorchDataLoader(range(3)), TorchDataLoader(range(3), batch_size=None)
    assert dataloader.samplers_of(batched) == [batched.batch_sampler, batched.sampler]
    assert dataloader.samplers_of(unbatched) == [unbatched.sampler]


def test_workers_can_be_ended_while_their_iterator_lives():
    before = set(multiprocessing.active_children())
    batches = iter(TorchDataLoader(range(9), num_workers=1))
    (worker,) = set(multiprocessing.active_children()) - before
    dataloader.shut_down_workers(batches)
    assert not worker.is_alive()


def test_the_worker_info_is_one_global_whose_data_set_can_be_replaced():
    with dataloader.acting_as_worker(1, 2, 30, "first"):
        dataloader.set_worker_dataset("second")
        info = get_worker_info()
    assert (info.id, info.num_workers, info.seed, info.dataset, get_worker_info()) == (1, 2, 30, "second", None)


def test_pinning_goes_through_containers_and_leaves_other_objects_alone():
    other = SimpleNamespace(state=[torch.ones(1)])
    pinned = dataloader.pin_memory({"a": [SimpleNamespace(pin_memory=lambda: "pinned"), other]})
    assert pinned["a"][0] == "pinned"
    assert pinned["a"][1] is other


def test_the_global_generators_are_those_behind_the_modules_functions():
    generators, draws = global_generators(), []
    for _ in range(2):
        generators["torch"].manual_seed(1), generators["numpy"].seed(1), generators["python"].seed(1)
        draws.append((torch.rand(()).item(), np.random.rand(), random.random()))
    assert draws[0] == draws[1]


@pytest.mark.parametrize("kind", [np.random.RandomState, np.random.Generator])
def test_a_numpy_generator_keeps_the_bit_generator_that_it_was_given(kind):
    bits = np.random.PCG64(0)
    assert bit_generator_of(kind(bits)) is bits


def test_monais_cache_holds_its_items_in_one_attribute():
    assert getattr(CacheDataset([4, 5], progress=False), CACHE) == [4, 5]


@pytest.mark.filterwarnings("ignore")
def test_lightning_asks_for_batches_from_its_fetchers_module():
    lightning = pytest.importorskip("lightning")
    seen = []

    class Module(lightning.LightningModule):
        def validation_step(self, batch, _):
            seen.append((batch, lightning_is_fetching()))

    loader = TorchDataLoader(range(1), collate_fn=lambda _: lightning_is_fetching())
    quiet = {"logger": False, "enable_progress_bar": False, "enable_checkpointing": False}
    lightning.Trainer(accelerator="cpu", **quiet).validate(Module(), loader, verbose=False)
    assert (seen, list(loader)) == ([(True, False)], [False])
