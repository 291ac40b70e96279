import multiprocessing
import threading

import monai.transforms
import pytest


@pytest.fixture(autouse=True)
def nothing_is_left_running():
    before = set(multiprocessing.active_children())
    yield
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("fastcore")]
    assert set(multiprocessing.active_children()) <= before


@pytest.fixture
def misses(monkeypatch):
    """The items that a disk cache has had to compute."""
    seen, real = [], monai.transforms.Compose.__call__

    def call(self, item, *args, **options):
        seen.extend([item] * options.get("threading", False))
        return real(self, item, *args, **options)

    monkeypatch.setattr(monai.transforms.Compose, "__call__", call)
    return seen
