import itertools
import threading

import pytest

from fastcore.data import BackgroundGenerator


@pytest.mark.parametrize("depth", [-1, 0, 1, 3])
def test_it_yields_everything_and_stays_finished(depth):
    items = BackgroundGenerator([None, 1, 2, 3], depth)
    assert (items.next(), next(items), list(items), list(items)) == (None, 1, [2, 3], [])


def test_it_starts_at_once_and_runs_no_further_than_the_buffer():
    made, reached = [], [threading.Event() for _ in range(100)]

    def source():
        for item, event in enumerate(reached):
            made.append(item)
            event.set()
            yield item

    items = BackgroundGenerator(generator=source(), max_prefetch=2)
    assert reached[2].wait(60)
    assert next(items) == 0
    assert reached[3].wait(60)
    items.close()
    assert made == [0, 1, 2, 3]


@pytest.mark.parametrize("depth", [0, 1])
def test_break_ends_the_thread_and_loses_nothing(depth):
    items, seen = BackgroundGenerator(range(50), depth), []
    for _ in range(25):
        for item in items:
            seen.append(item)
            break
        assert "fastcore-prefetch" not in [thread.name for thread in threading.enumerate()]
    assert [*seen, *items] == list(range(50))


def test_dropping_it_ends_the_thread():
    assert next(BackgroundGenerator(itertools.count())) == 0
    assert "fastcore-prefetch" not in [thread.name for thread in threading.enumerate()]


def test_an_error_comes_after_the_items_before_it():
    items = BackgroundGenerator(1 / x for x in (1, 2, 0, 4))
    assert (next(items), next(items)) == (1, 0.5)
    with pytest.raises(ZeroDivisionError):
        next(items)
