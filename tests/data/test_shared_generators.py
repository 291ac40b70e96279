"""A sampler may share its generator with other loaders, the training loop or the data set, and a run still repeats."""

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, RandomSampler, Sampler

from fastcore.data import DataLoaderX, ThreadDataLoader
from fastcore.data._loading import prefetch
from tests.data.test_against_stock import known_buffers, let_threads_catch_up  # noqa: F401
from tests.data.test_resume import stored


class Lazy(Sampler):
    """Draws each index from NumPy's global generator as it is asked for."""

    def __iter__(self):
        return (np.random.randint(6) for _ in range(6))


SAMPLERS = {
    "shuffle": lambda generator: {"shuffle": True, "generator": generator},
    "shuffle, global": lambda generator: {"shuffle": True},
    "shuffle, given the global": lambda generator: {"shuffle": True, "generator": torch.default_generator},
    "replacement": lambda generator: {"sampler": RandomSampler(range(6), True, 70, generator), "batch_size": 16},
    "two permutations": lambda generator: {"sampler": RandomSampler(range(6), False, 12, generator)},
    "the user's": lambda generator: {"sampler": Lazy()},
}


@pytest.fixture
def slow_threads(monkeypatch):
    """A function, after a call of which a prefetch thread makes no batch until the loop is waiting for it."""
    allow, take = prefetch._Producer.allow, prefetch.BatchPrefetcher.__next__

    def take_one(self):
        allow(self._producer, self._taken + 1)
        return take(self)

    def slow_down():
        monkeypatch.setattr(prefetch._Producer, "allow", lambda self, limit: None)
        monkeypatch.setattr(prefetch.BatchPrefetcher, "__next__", take_one)

    return slow_down


@pytest.mark.parametrize("options", [{}, {"buffer_size": 0}, {"num_workers": 1, "use_thread_workers": True}], ids=str)
@pytest.mark.parametrize("name", SAMPLERS)
def test_nested_loaders_and_the_loop_draw_alike_at_any_speed(slow_threads, name, options):
    def run():
        torch.manual_seed(0), np.random.seed(0)
        generator, seen = torch.Generator().manual_seed(0), []
        outer, inner = (
            ThreadDataLoader(range(6), **{"batch_size": 2} | SAMPLERS[name](generator), **options) for _ in "oi"
        )
        for batch in (batch for _ in range(2) for batch in outer):
            let_threads_catch_up()
            seen += [batch.tolist(), torch.rand(1).item(), np.random.rand(), *(other.tolist() for other in inner)]
        return seen

    with_fast_threads = run()
    slow_threads()
    assert run() == with_fast_threads


def steps(batches):
    return [(let_threads_catch_up(), batch.tolist(), torch.rand(1).item()) for batch in batches]


@pytest.mark.parametrize("options", [{}, {"drop_last": True}, {"batch_size": None}, {"num_workers": 1}], ids=str)
@pytest.mark.parametrize("length", [2, 8, 9])
def test_a_shuffle_from_the_generator_of_the_loop_draws_when_torchs_loader_does(length, options):
    def run(kind):
        loader = kind(torch.arange(length), **{"batch_size": 2} | options, shuffle=True, generator=torch.manual_seed(0))
        return steps(loader), steps(loader)

    assert run(DataLoaderX) == run(DataLoader)


@pytest.mark.parametrize("is_global", [False, True])
@pytest.mark.parametrize("delivered", [1, 2, 3, 4])
def test_a_draw_that_was_put_off_is_made_once_after_resuming(delivered, is_global):
    def build():
        generator = torch.manual_seed(0) if is_global else torch.Generator().manual_seed(0)
        return ThreadDataLoader(range(7), batch_size=2, shuffle=True, generator=generator)

    batches = iter(loader := build())
    steps(next(batches) for _ in range(delivered))
    state = stored(loader.state_dict())
    expected = steps(batches), steps(loader)
    (resumed := build()).load_state_dict(state)
    assert (steps(resumed), steps(resumed)) == expected


def test_a_sampler_and_a_data_set_take_turns_at_one_generator_as_in_torch():
    def run(kind, **options):
        np.random.seed(0)
        return list(kind(range(6), 2, sampler=Lazy(), collate_fn=lambda items: (items, np.random.rand()), **options))

    assert run(DataLoaderX, max_prefetch=4) == run(DataLoader)


def test_a_samplers_error_comes_after_the_batches_before_it():
    seen = []
    with pytest.raises(ZeroDivisionError):
        seen.extend(batch.item() for batch in DataLoaderX(range(7), sampler=(6 // n for n in (1, 2, 3, 0))))
    assert seen == [6, 3, 2]
