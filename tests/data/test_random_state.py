"""A loader only draws from the data set's generators, and every worker's copy of them is seeded anew."""

import random
import threading

import monai.data
import numpy as np
import pytest
import torch
from monai import transforms

from fastcore.data import DataLoader, DataLoaderX, ThreadDataLoader


def shift(seed=0):
    return transforms.Compose([transforms.RandShiftIntensity(1.0, prob=1)]).set_random_state(seed)


def zeros(count):
    return [torch.zeros(1, 1)] * count


def draws(batches):
    return [value for batch in batches for value in batch.flatten().tolist()]


def expected_draws(seed, count):
    return draws(map(shift(seed), zeros(count)))


def counted_loader(kind, depth):
    """A loader, its transform, and a semaphore that counts the batches made."""
    made, transform = threading.Semaphore(0), shift()
    dataset = monai.data.Dataset(zeros(12), transform)
    options = {"buffer_size" if kind is ThreadDataLoader else "max_prefetch": depth}
    loader = kind(dataset, collate_fn=lambda items: made.release() or items[0], **options)
    return loader, transform.set_random_state(0), made


@pytest.mark.parametrize("kind", [ThreadDataLoader, DataLoaderX])
@pytest.mark.parametrize("depth", [1, 5])
def test_a_pass_that_is_left_has_drawn_for_exactly_a_full_buffer(kind, depth):
    loader, _, _ = counted_loader(kind, depth)
    next(iter(loader))
    assert draws(loader) == expected_draws(0, 24)[depth + 2 :][:12]


@pytest.mark.parametrize("kind", [ThreadDataLoader, DataLoaderX])
@pytest.mark.parametrize("meanwhile", ["draw", "seed", "seed in place"])
def test_dropping_an_iterator_undoes_nothing(kind, meanwhile):
    loader, transform, made = counted_loader(kind, 1)
    preview = iter(loader)
    next(preview)
    assert all(made.acquire(timeout=60) for _ in range(3))
    if meanwhile == "draw":
        loader.dataset[0]
    elif meanwhile == "seed":
        transform.set_random_state(7)
    else:
        transform.transforms[0].R.set_state(shift(7).transforms[0].R.get_state())
    del preview
    assert draws(loader) == (expected_draws(0, 16)[4:] if meanwhile == "draw" else expected_draws(7, 12))


class Pairs(torch.utils.data.Dataset):
    """An image and a label that are augmented in step, beside a generator of each other kind."""

    def __init__(self):
        self.steps = {"image": shift(), "label": shift()}  # MONAI's seeding does not look into a dictionary
        self.numpy, self.python, self.torch = np.random.default_rng(0), random.Random(0), torch.Generator()

    def __len__(self):
        return 4

    def __getitem__(self, index):
        pair = [step(torch.zeros(1, 1)).item() for step in self.steps.values()]
        return torch.tensor([*pair, self.numpy.random(), self.python.random(), torch.rand((), generator=self.torch)])


def seed_numpy(worker):
    np.random.seed(worker)


WAYS = {
    "torch's default": (DataLoaderX, {}),
    "MONAI's default": (DataLoader, {}),
    "own function": (DataLoader, {"worker_init_fn": seed_numpy}),
    "threads": (ThreadDataLoader, {"use_thread_workers": True, "worker_init_fn": seed_numpy}),
}


@pytest.mark.parametrize("way", WAYS)
def test_workers_and_epochs_draw_their_own_augmentation_repeatably(way):
    def two_epochs():
        torch.manual_seed(1)
        loader = WAYS[way][0](Pairs(), num_workers=2, **WAYS[way][1])
        return torch.cat([*loader, *loader])

    samples = two_epochs()
    assert [len(column.unique()) for column in samples.T] == [8] * 5
    assert torch.equal(samples[:, 0], samples[:, 1])
    assert torch.equal(samples, two_epochs())


def test_the_workers_of_an_iterable_data_set_draw_their_own_augmentation():
    loader = DataLoaderX(monai.data.IterableDataset(zeros(4), shift()), num_workers=2)
    assert len({*draws(loader), *draws(loader)}) == 8


@pytest.mark.parametrize("threads", [False, True])
def test_what_a_worker_init_function_seeds_stays_seeded(threads):
    def init(worker):
        torch.utils.data.get_worker_info().dataset.transform.set_random_state(worker)

    dataset = monai.data.Dataset(zeros(4), shift(0))  # worker 0 is given the state that it had already
    values = draws(ThreadDataLoader(dataset, num_workers=2, worker_init_fn=init, use_thread_workers=threads))
    assert [values[::2], values[1::2]] == [expected_draws(0, 2), expected_draws(1, 2)]
