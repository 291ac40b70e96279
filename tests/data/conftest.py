import multiprocessing
import threading

import pytest


@pytest.fixture(autouse=True)
def nothing_is_left_running():
    before = set(multiprocessing.active_children())
    yield
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("fastcore")]
    assert set(multiprocessing.active_children()) <= before
