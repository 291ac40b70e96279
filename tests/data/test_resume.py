"""A loader that loads a state gives exactly the batches that the one which saved it went on to give."""

import collections
import io
import itertools
import random
import threading

import monai.data
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from monai import transforms
from torch.utils.data import DistributedSampler, WeightedRandomSampler

from fastcore.data import CacheDataset, DataLoader, DataLoaderX, ThreadDataLoader
from fastcore.data._resuming import random_state
from tests import forks
from tests.data.samples import assert_same, cases, pipeline

THREADS = {"num_workers": 2, "use_thread_workers": True}


def seed(number):
    torch.manual_seed(number), np.random.seed(number), random.seed(number)


def stored(state):
    file = io.BytesIO()
    torch.save(state, file)
    file.seek(0)
    return torch.load(file, weights_only=True)


def augmented(number):
    crop = transforms.RandSpatialCropd("x", 2)
    noise = transforms.OneOf(
        [transforms.RandGaussianNoised("x", 1.0), transforms.RandShiftIntensityd("x", 1.0, prob=1)]
    )
    items = [{"x": torch.arange(9.0).view(1, 9) + 10 * i} for i in range(11)]
    return CacheDataset(items, transforms.Compose([crop, noise]).set_random_state(number), progress=False)


def check(build, stop, model=lambda: None, epochs=3):
    """Saves after `stop` batches, or if that is None between epochs, in the second epoch."""

    def train(loader, count, saving):
        for epoch in range(count):
            if saving and epoch == 1 and stop is None:
                saved.append(stored(loader.state_dict()))
            for index, batch in enumerate(loader, 1):
                if saved:
                    yield batch, model()
                else:
                    model()
                if saving and (epoch, index) == (1, stop):
                    saved.append(stored(loader.state_dict()))

    saved = []
    seed(1)
    expected = list(train(build(1), epochs, True))
    seed(2)
    loader = build(2)
    loader.load_state_dict(saved[0])
    assert_same(stored(loader.state_dict())["place"], saved[0]["place"])
    iter(loader) if stop else None  # frameworks make iterators that they never use
    assert expected
    assert_same(list(train(loader, epochs - 1, False)), expected)


WAYS = [
    (DataLoader, {}),
    (DataLoader, {"num_workers": 2}),
    (DataLoader, {"num_workers": 2, "persistent_workers": True}),
    (ThreadDataLoader, {"buffer_size": 4}),
    (ThreadDataLoader, {"buffer_size": 0, "repeats": 2}),
    (ThreadDataLoader, {"num_workers": 2, "buffer_size": 3}),
    (ThreadDataLoader, THREADS),
    (DataLoaderX, {"max_prefetch": 2}),
]


@pytest.mark.parametrize(("kind", "options"), WAYS, ids=lambda value: getattr(value, "__name__", str(value)))
@pytest.mark.parametrize("stop", [None, 1, 3, 6])
def test_resumes_beside_a_model_with_dropout(kind, options, stop):
    check(lambda n: kind(augmented(n), batch_size=2, shuffle=True, **options), stop, lambda: torch.rand(1))


@given(
    stop=st.integers(1, 3), batch=st.integers(1, 3), depth=st.integers(0, 9), threads=st.booleans(), drop=st.booleans()
)
def test_any_place(stop, batch, depth, threads, drop):
    options = {"batch_size": batch, "shuffle": True, "drop_last": drop} | (THREADS if threads else {})
    check(lambda n: ThreadDataLoader(augmented(n), depth, generator=torch.Generator().manual_seed(n), **options), stop)


class Noisy(torch.utils.data.Dataset):
    """Draws from the global generators, and from its own."""

    def __init__(self, number):
        self.own = [np.random.default_rng(number), random.Random(number), torch.Generator().manual_seed(number)]

    def __len__(self):
        return 7

    def __getitem__(self, index):
        own = [self.own[0].random(), self.own[1].random(), torch.rand((), generator=self.own[2]).item()]
        return torch.tensor([index, np.random.rand(), random.random(), torch.rand(()).item(), *own])


@pytest.mark.parametrize(("kind", "options"), WAYS[:6], ids=lambda value: getattr(value, "__name__", str(value)))
def test_a_data_set_that_uses_every_kind_of_generator(kind, options):
    check(lambda n: kind(Noisy(n), shuffle=True, **options), 3)


@pytest.mark.parametrize("options", [{}, THREADS])
def test_data_sets_made_of_others(options):
    def build(number):
        zipped = monai.data.ZipDataset([augmented(number), augmented(number + 5)])
        arrays = monai.data.ArrayDataset([torch.zeros(1, 2)] * 3, transforms.RandGaussianNoise(1.0))
        whole = torch.utils.data.ConcatDataset([zipped, arrays.set_random_state(number)])
        return ThreadDataLoader(whole, 3, shuffle=True, **options)

    check(build, 3)


MODULE_RNG = np.random.default_rng(0)


class Drifting(torch.utils.data.Dataset):
    reads = 0

    def __getitem__(self, index):
        self.reads += 1
        return self.reads + MODULE_RNG.random()

    def state_dict(self):
        return {"reads": self.reads}

    def load_state_dict(self, state):
        self.reads = state["reads"]


def test_state_inside_a_subset_and_a_generator_of_the_module():
    check(lambda n: ThreadDataLoader(torch.utils.data.Subset(Drifting(), range(7)), 3), 2)


def test_a_transform_that_seldom_draws_from_torch():
    made = threading.Semaphore(0)

    def seldom(index):
        value = torch.rand(()).item() if index in (7, 8) else 0.0
        made.release()
        return value

    loader = ThreadDataLoader(monai.data.Dataset(range(9), seldom), 3)
    batches = iter(loader)
    for count in (4, 1, 1, 1, 1, 1):  # the thread gets as far as it can before each step
        next(batches)
        assert all(made.acquire(timeout=60) for _ in range(count))
    state, expected = loader.state_dict(), list(batches)
    loader.load_state_dict(state)
    assert_same(list(loader), expected)


class Lazy:
    def __iter__(self):
        return (random.randrange(11) for _ in range(9))


class Counting:
    def __init__(self):
        self.epoch = 0

    def __iter__(self):
        self.epoch += 1
        return iter(np.random.RandomState(self.epoch).permutation(11).tolist())


@pytest.mark.parametrize(
    "sampler",
    [lambda: WeightedRandomSampler(torch.arange(11.0), 9), lambda: DistributedSampler(range(11), 2, 1), Lazy, Counting],
)
@pytest.mark.parametrize("options", [{}, THREADS])
@pytest.mark.parametrize("stop", [None, 1])
def test_samplers(sampler, options, stop):
    check(lambda n: ThreadDataLoader(augmented(n), 3, sampler=sampler(), **options), stop)


class Stream(torch.utils.data.IterableDataset):
    def __init__(self):
        self.at = 0

    def __iter__(self):
        while self.at < 9:
            self.at += 1
            yield self.at + np.random.rand()
        self.at = 0

    def state_dict(self):
        return {"at": self.at}

    def load_state_dict(self, state):
        self.at = state["at"]


@pytest.mark.parametrize("kind", [DataLoader, ThreadDataLoader])
@pytest.mark.parametrize("stop", [None, 2])
def test_an_iterable_data_set_with_a_state(kind, stop):
    check(lambda n: kind(Stream(), batch_size=2), stop)


@pytest.mark.parametrize("kind", [DataLoader, ThreadDataLoader])
def test_a_state_taken_after_a_break_and_resumed_twice(kind):
    def build(number):
        seed(number)
        return kind(augmented(number), shuffle=True)

    expected, batches, state = list(build(1)), [], None
    for number, count in ((1, 3), (2, 4), (3, 99)):
        loader = build(number)
        if state:
            loader.load_state_dict(state)
        batches += itertools.islice(loader, count)
        state = stored(loader.state_dict())
    assert_same(batches, expected)


def real_loader():
    return ThreadDataLoader(CacheDataset(cases(6), pipeline(), progress=False), 3, batch_size=1, shuffle=True)


@pytest.mark.slow
def test_resumes_in_a_new_process(tmp_path):
    loader = real_loader()
    batches = iter(loader)
    next(batches), next(batches)
    torch.save(loader.state_dict(), tmp_path / "state.pt")
    code = """
import sys, torch
from tests.data.test_resume import real_loader
loader = real_loader()
loader.load_state_dict(torch.load(sys.argv[1], weights_only=True))
print([batch["image"].sum().item() for batch in loader])
"""
    expected = [batch["image"].sum().item() for batch in batches]
    assert forks.python("-c", code, tmp_path / "state.pt").stdout == f"{expected}\n"


@pytest.mark.parametrize(
    ("build", "reason"),
    [
        (lambda: DataLoader(monai.data.IterableDataset(range(5))), "iterable data set needs state_dict"),
        (lambda: DataLoader(Stream(), num_workers=1), "num_workers=0"),
        (lambda: DataLoader(range(5), num_workers=2, in_order=False), "in_order=False"),
        (lambda: ThreadDataLoader(Noisy(0), **THREADS), "threads draw from a global random generator"),
    ],
)
def test_where_it_cannot_resume_it_says_so(build, reason):
    loader = build()
    next(iter(loader))
    with pytest.raises(RuntimeError, match=reason):
        loader.state_dict()


def test_a_sampler_that_does_not_repeat_is_noticed():
    loader, other = (DataLoader(range(5), sampler=order) for order in ([0, 1, 2], [1, 0, 2]))
    next(iter(loader))
    other.load_state_dict(loader.state_dict())
    with pytest.raises(RuntimeError, match="the sampler does not repeat"):
        list(other)


@pytest.mark.parametrize(
    ("other", "message"),
    [
        (lambda: DataLoader(range(9), batch_size=2), "batch_size = 1, but this loader has 2"),
        (lambda: DataLoader(range(8)), "data set length = 9, but this loader has 8"),
        (lambda: DataLoader(range(9), num_workers=1), "num_workers = 0"),
        (lambda: DataLoader(monai.data.Dataset(range(9), transforms.RandFlip())), "generators in the data set = 0"),
    ],
)
def test_the_state_of_another_loader_is_refused(other, message):
    loader = DataLoader(range(9))
    next(iter(loader))
    with pytest.raises(ValueError, match=message):
        other().load_state_dict(loader.state_dict())
    with pytest.raises(ValueError, match="format version 3"):
        loader.load_state_dict(loader.state_dict() | {"version": 3})


@pytest.mark.parametrize(("kind", "options"), [WAYS[1], WAYS[3], WAYS[6]], ids=["processes", "thread", "threads"])
@pytest.mark.parametrize("every", [1, 2, 99])
def test_how_often_the_states_are_saved_changes_nothing(monkeypatch, kind, options, every):
    clocks = collections.defaultdict(itertools.count)

    def is_due(holders):
        return next(clocks[holders]) % every == 0

    monkeypatch.setattr(random_state.StateHolders, "snapshot_is_due", is_due)
    check(lambda n: kind(augmented(n), shuffle=True, **options), 7, lambda: torch.rand(1), epochs=2)


def test_the_loop_and_the_data_each_keep_their_own_global_generator():
    def seldom(index):
        return torch.rand(()).item() if index % 4 == 3 else 0.0

    for stop in range(1, 9):
        check(lambda n: ThreadDataLoader(monai.data.Dataset(range(9), seldom), 2), stop, np.random.rand)


@pytest.mark.parametrize("kind", [DataLoader, ThreadDataLoader])
def test_a_state_saved_after_an_error_resumes_at_the_batch_that_failed(kind):
    def build(failing):
        def read(item):
            if item["x"].min() > failing:
                raise OSError("the disk has gone")
            return item

        seed(1)
        dataset = augmented(1)
        return kind(monai.data.Dataset(dataset.data, [read, dataset.transform]))

    expected, batches, loader = list(build(999)), [], build(45)
    with pytest.raises(RuntimeError, match="applying transform"):
        batches.extend(loader)
    (resumed := build(999)).load_state_dict(stored(loader.state_dict()))
    assert len(batches) == 5
    assert_same([*batches, *resumed], expected)


@pytest.mark.parametrize("kind", [DataLoader, ThreadDataLoader])
def test_a_stream_saved_after_its_short_last_batch_is_not_read_again(kind):
    check(lambda n: kind(Stream(), batch_size=2), 5)


def test_a_preview_from_the_same_loader_does_not_take_over_the_saved_place():
    loader = DataLoader(range(5))
    batches = iter(loader)
    next(batches), next(batches), next(iter(loader)), next(batches)
    loader.load_state_dict(loader.state_dict())
    assert [batch.item() for batch in loader] == [3, 4]


@given(draws=st.integers(0, 1300), bits=st.sampled_from([np.random.MT19937, np.random.PCG64]))
def test_a_numpy_state_comes_back_with_its_waiting_normal_deviate(draws, bits):
    generator, other = np.random.RandomState(bits(draws)), np.random.RandomState(bits(0))
    generator.standard_normal(draws)
    random_state.set_state(other, stored(random_state.get_state(generator)))
    assert other.standard_normal(700).tolist() == generator.standard_normal(700).tolist()
